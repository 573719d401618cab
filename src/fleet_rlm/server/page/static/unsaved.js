// Settings that are edited and not saved. They outlast their screen, but only in memory, as they may be keys.

export const unsaved = {
  updates: {},
  place: "user",

  get any() {
    return Object.keys(this.updates).length > 0;
  },

  set(name, value) {
    this.updates[name] = value;
    document.body.classList.add("unsaved");
  },

  /** What was edited again while these were being saved stays. */
  clear(saved = this.updates) {
    for (const name in saved) if (this.updates[name] === saved[name]) delete this.updates[name];
    document.body.classList.toggle("unsaved", this.any);
  },
};

addEventListener("beforeunload", (event) => unsaved.any && event.preventDefault());
addEventListener("signedout", () => unsaved.clear());
