// A long conversation is read from its end, a page of turns at a time.
import { json } from "./api.js";
import { fill, h } from "./run/dom.js";
import { count } from "./run/format.js";

const TURNS = 20;

export class Paging {
  first; // The id of the earliest turn that has been read.
  #read = 0; // How many turns it had when it was last read.

  constructor(showEarlier) {
    this.button = h("button.earlier", { hidden: true, onclick: showEarlier });
  }

  latest(id) {
    return json("GET", `sessions/${id}?last=${TURNS}`);
  }

  /** Whether this latest page goes on from those before. If too much has happened since, the reading starts again. */
  joins(page) {
    const joins = page.earlier_turns < this.#read;
    if (!joins) this.startAt(page);
    this.#read = page.earlier_turns + page.turns.length;
    return joins;
  }

  /** The page before `first`. Nothing, if another call has got it or the reading has started again. */
  async earlier(id) {
    const before = this.first;
    const page = await json("GET", `sessions/${id}?last=${TURNS}&before=${before}`);
    return before === this.first ? page : null;
  }

  startAt({ turns, earlier_turns }) {
    this.first = turns[0]?.id;
    this.button.hidden = !earlier_turns;
    fill(this.button, "Show earlier", h("span.muted", count(earlier_turns, "turn")));
  }
}
