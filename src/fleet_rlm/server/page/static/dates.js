// When a conversation was last used, in the reader's time zone.

const midnight = (date) => new Date(date).setHours(0, 0, 0, 0);
// Rounded, as a day has 23 or 25 hours when the clocks change.
const daysAgo = (date) => Math.round((midnight(new Date()) - midnight(date)) / 86_400_000);

const month = new Intl.DateTimeFormat(undefined, { month: "long", year: "numeric" });
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
export const fullDate = new Intl.DateTimeFormat(undefined, { dateStyle: "long", timeStyle: "short" }).format;

/** The heading that it stands under. */
export function period(date) {
  const days = daysAgo(date);
  if (days < 1) return "Today";
  if (days === 1) return "Yesterday";
  return days <= 7 ? "Previous 7 days" : month.format(date);
}

/** What that heading leaves open. */
export const shortDate = (date) => (daysAgo(date) <= 1 ? clock : day).format(date);
