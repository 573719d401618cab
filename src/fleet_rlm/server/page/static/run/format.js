// Numbers and values as short text.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 0.1) return "<0.1 s";
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

export function fileSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${+(bytes / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB"][power]}`;
}

/** From the payload that closes a node or a run. A model without a known price has no cost. */
export function spent({ seconds, usage }) {
  const cached = usage?.cache_read_tokens ? ` (${compact.format(usage.cache_read_tokens)} cached)` : "";
  const tokens = usage?.total_tokens && `${compact.format(usage.total_tokens)} tokens${cached}`;
  const cost = usage?.cost && `$${usage.cost.toFixed(usage.cost < 1 ? 4 : 2)}`;
  return [seconds != null && duration(seconds), tokens, cost].filter(Boolean).join(" · ");
}

export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

/** Easier to read than JSON, and less exact. */
export function outline(value) {
  if (!isNested(value)) return asText(value);
  const line = ([key, item]) => {
    const text = outline(item).replaceAll("\n", "\n  ");
    if (Array.isArray(value)) return `- ${text}`;
    return isNested(item) || text.includes("\n") ? `${key}:\n  ${text}` : `${key}: ${text}`;
  };
  return Object.entries(value).map(line).join("\n");
}

const isNested = (value) => typeof value === "object" && Object.keys(value ?? {}).length > 0;

export const oneLine = (value) => [value].flat().map(outline).join(", ").slice(0, 400).replace(/\s+/g, " ").trim();

/** Characters that hide or reorder text are spelled out, so that code reads as it runs. */
export function visible(text) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\t\n]|\r\n)[\p{Cc}\p{Cf}\u2028\u2029]/gu, spell);
}

export const withoutColours = (text) => text.replace(/\x1b\[[\d;]*[A-Za-z]/g, "");
