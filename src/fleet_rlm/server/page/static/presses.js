// A press acts on the control that it was meant for, and never on one that has just taken its place.

const CONTROLS = "button, a, summary, input:is([type=checkbox], [type=radio])";
const SETTLE_MS = 500;

/** For a control that appears by itself and cannot be taken back: it waits until the user can have seen it. */
export function settle(button) {
  button.ariaDisabled = true;
  setTimeout(() => (button.ariaDisabled = null), SETTLE_MS);
  return button;
}

export function guardPresses() {
  const ignore = (event) => (event.preventDefault(), event.stopPropagation());
  let first; // Under the first click of a double click.
  const onPointer = (event) => {
    const control = event.target.closest?.(CONTROLS);
    if (event.detail === 1) first = control;
    if (control?.ariaDisabled === "true" || (event.detail > 1 && control !== first)) ignore(event);
  };
  const onKey = (event) => {
    const activates = event.key === "Enter" ? !event.shiftKey : event.key === " " && event.target.closest(CONTROLS);
    if (event.repeat && activates) ignore(event);
  };
  addEventListener("mousedown", onPointer, true);
  addEventListener("click", onPointer, true);
  addEventListener("keydown", onKey, true);
}
