// A run's steps, tool calls and child RLMs. Events only change the model; what is open is drawn once a frame.
import { block, fields } from "./blocks.js";
import { fill, h, icon } from "./dom.js";
import { count, oneLine, outline, spent, withoutColours } from "./format.js";
import { Waiting } from "./waiting.js";
import { inPlainWords, toolAction, withStopsInWords } from "./words.js";

const ROWS = 100;
const NODE_KINDS = ["rlm_executing", "reasoning_step", "tool_call"];
// The heading shows these while they last.
const PASSED = ["fetching", "starting", "sandbox_starting", "sending_files", "sandbox_ready", "model_waiting"];
// What stands for the answer if the turn is stopped first. Older logs have the second.
const UNASKED = ["The turn was stopped first.", "The user did not reply."];
const STOPS = ["Cancelled", "Stopped"];

class Branch {
  items = []; // Branches, and the text of notes.
  output = "";
  end = null; // The payload that closed it.
  running = 0; // How many of its children are open.
  waits = false; // For the user, who is shown the action in a card.
  asked = null; // The `type` of its last request to the user.
  refusal = null; // The flag for a no to that.
  chosen = null; // Whether the reader opened it; null leaves that to `opensItself`.
  #drawn = 0;
  #room = ROWS;

  constructor(event, parent) {
    Object.assign(this, { event, parent });
    this.leads = !parent?.running; // Of children that run at once, only the first unfolds.
    this.inChild = event.payload.depth > 0 || parent?.inChild;
  }

  get opensItself() {
    const { kind, payload } = this.event;
    const onlyGroups = kind === "reasoning_step" ? !payload.source : payload.depth === 0;
    return onlyGroups || (!this.end && this.leads && !this.waits);
  }

  /** If so, what it gave was only meant for the model. */
  get wasRefused() {
    return this.refusal && (this.event.text === "ask_user" || String(this.end?.error).includes("was not approved"));
  }

  heading() {
    const { kind, text, payload } = this.event;
    if (kind === "reasoning_step") return [h("span.tag", `Step ${payload.step}`), h("span.title", text.trim())];
    if (kind === "rlm_executing")
      return [h("span.tag.rlm", payload.depth ? "Child RLM" : "RLM"), h("span.title", text)];
    const first = oneLine(Object.values(payload.args ?? {})[0] ?? "");
    return [h("span.tag.tool", { title: text }, toolAction(text)), h("span.title.mono", first)];
  }

  create() {
    const onclick = (click) => {
      click.preventDefault();
      this.chosen = !this.element.open;
      this.draw();
    };
    this.state = h("span.state");
    this.element = h("details.node", h("summary", { onclick }, icon("chevron"), this.heading(), this.state));
    this.draw();
    return this.element;
  }

  status() {
    if (!this.end && this.waits) return h("span.flag.warn", "Waiting for you");
    if (!this.end) return h("span.spinner", { role: "img", "aria-label": "Running" });
    const { error, result, stopped_by, cut } = this.end;
    if (this.wasRefused) return [h("span.flag.warn", this.refusal), spent(this.end)];
    const exit = result?.exit_code && `Exit ${result.exit_code}`;
    const flag = cut || STOPS.includes(error) || stopped_by ? "Stopped" : error ? "Failed" : exit;
    return [flag && h(`span.flag.${flag === "Stopped" ? "warn" : "bad"}`, flag), spent(this.end)];
  }

  draw() {
    if (!this.element) return;
    fill(this.state, this.status());
    this.element.open = this.chosen ?? this.opensItself;
    if (!this.element.open) return;
    if (!this.list) {
      const { source, args } = this.event.payload;
      const onclick = () => ((this.#room += 5 * ROWS), this.draw());
      [this.list, this.more, this.outcome] = [h("div"), h("button.quiet.more", { onclick }), h("div")];
      const given = source ? block("code", source, "python") : fields(args);
      this.element.append(h("div.inside", given, this.list, this.more, this.outcome));
    }
    for (; this.#drawn < Math.min(this.items.length, this.#room); this.#drawn++) {
      const item = this.items[this.#drawn];
      this.list.append(item instanceof Branch ? item.create() : h("p.note", item));
    }
    this.more.hidden = this.#drawn === this.items.length;
    this.more.textContent = `Show more (${(this.items.length - this.#drawn).toLocaleString("en")} left)`;
    this.drawOutcome();
  }

  drawOutcome() {
    const { result: raw, error } = (!this.wasRefused && this.end) || {};
    const result = withStopsInWords(raw);
    // A tool that runs code returns what it printed. Its exit code is in the heading, and its files are in the turn.
    const ranCode = typeof result?.output === "string" && "exit_code" in result;
    const { output, exit_code, artifacts, ...rest } = ranCode ? result : {};
    const printed = this.output || output;
    const returned = ranCode
      ? fields(rest)
      : this.event.kind === "rlm_executing"
        ? fields(result)
        : block("result", outline(result));
    fill(
      this.outcome,
      printed && block("output", withoutColours(printed)),
      result != null && returned,
      error && !STOPS.includes(error) && block("error", withoutColours(outline(error)), "bad"),
    );
    if (!this.end) for (const pre of this.outcome.querySelectorAll("pre")) pre.scrollTop = pre.scrollHeight;
  }
}

export class RunTree extends Branch {
  #branches = new Map();
  #changed = new Set();
  #steps = 0;
  #children = 0;
  #waiting;
  #tick;

  constructor(open, started) {
    super({ payload: {} });
    this.#waiting = new Waiting(started);
    this.chosen = open;
    this.create().classList.add("tree");
    this.#touch(this);
  }

  heading() {
    return (this.title = h("span.title"));
  }

  parentOf(event) {
    return this.#branches.get(event.parent_id) ?? this;
  }

  add(event) {
    const { kind, text, payload } = event;
    const parent = this.parentOf(event);
    parent.waits = kind === "hitl_request";
    if (parent.waits) parent.asked = payload.type;
    this.#waiting.add(event);
    if (NODE_KINDS.includes(kind)) {
      const branch = new Branch(event, parent);
      this.#branches.set(event.id, branch);
      parent.items.push(branch);
      parent.running++;
      this.#steps += kind === "reasoning_step";
      this.#children += payload.depth > 0;
    } else if (payload.code === "ended") {
      if (parent === this) return; // Its start was dropped.
      parent.end = payload;
      parent.parent.running--;
    } else if (kind === "cell_output") parent.output += text;
    else if (kind === "hitl_resolved") {
      const [note, refusal] = decision(event, parent.asked === "question");
      parent.items.push(note);
      parent.refusal = refusal;
    } else if (kind === "memory_update") parent.items.push(`Updated its ${payload.block} notes.`);
    else if (kind === "hitl_request" && payload.tool) parent.items.push(`${toolAction(payload.tool)}?`);
    else if (text && !PASSED.includes(payload.code)) parent.items.push(inPlainWords(text));
    this.#touch(parent);
  }

  /** `totals` is the last event's payload. Nodes that are still open were cut short. */
  finish(totals) {
    this.end = { seconds: totals.seconds, usage: totals.usage };
    for (const branch of this.#branches.values()) {
      if (!branch.end) this.#touch(Object.assign(branch, { end: { cut: true } }));
    }
    this.#touch(this);
  }

  #touch(branch) {
    if (!this.#changed.size) requestAnimationFrame(() => this.#flush());
    this.#changed.add(this).add(branch);
  }

  #flush() {
    const counts = [count(this.#steps, "step"), this.#children && count(this.#children, "child RLM")];
    this.title.textContent =
      [!this.end && `${this.#waiting}`, ...(this.#steps ? counts : [])].filter(Boolean).join(" · ") || "Run";
    this.element.hidden = this.end && !this.items.length;
    for (const branch of this.#changed) branch.draw();
    this.#changed.clear();
    clearTimeout(this.#tick);
    if (!this.end && this.element.isConnected) this.#tick = setTimeout(() => this.#touch(this), 1000);
  }
}

/** A note, and a flag if it was a no. */
function decision({ text, payload }, isQuestion) {
  if (payload.approved) return [isQuestion ? `Answered: ${text}` : `Approved. ${text}`];
  const notRun = isQuestion ? "" : ", so it was not run";
  if (payload.timed_out) return [`No reply came in time${notRun}.`, "No reply"];
  if (UNASKED.includes(text)) return [`The turn was stopped before you replied${notRun}.`];
  return isQuestion ? [`You skipped it. ${text}`, "Skipped"] : [`You denied it${notRun}. ${text}`, "Denied"];
}
