// Numbers as people read them.

const formats = new Map();

/** One formatter is kept for each precision, because making one takes far longer than using it. */
function digits(value, most) {
  if (!formats.has(most)) formats.set(most, new Intl.NumberFormat("en", { maximumSignificantDigits: most }));
  return formats.get(most).format(value);
}

const whole = (value) => digits(Math.round(value), 21);
const figure = (value, most = 4) =>
  Math.abs(value) >= 1e9 ? value.toExponential(1) : Math.abs(value) >= 1000 ? whole(value) : digits(value, most);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share, decimals = 1) => `${(100 * share).toFixed(decimals)}%`;
const sentence = (text) => text.replace(/^[a-z](?=[a-z]*( |$))/, (letter) => letter.toUpperCase()); // but not mIoU
const score = (measure, value) => (value == null ? "–" : measure.share ? percent(value) : figure(value));
const scoreTick = (measure) => (value) => (measure.share ? `${digits(100 * value, 4)}%` : figure(value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

/** Less is better. */
const errorOf = (measure, value) => (measure.share ? 1 - value : value);

/** A difference of scores, with its sign. */
function gap(measure, value) {
  return (value < 0 ? "−" : "+") + (measure.share ? (100 * Math.abs(value)).toFixed(1) : figure(Math.abs(value), 3));
}

function size(bytes) {
  let power = 0;
  while (bytes >= 999.5 * 1000 ** power && power < 4) power++;
  return `${digits(bytes / 1000 ** power, 3)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** The unit in which to give so many seconds, and its length. */
function timeUnit(seconds) {
  return seconds < 1 ? ["ms", 0.001] : seconds < 200 ? ["s", 1] : seconds < 12000 ? ["min", 60] : ["h", 3600];
}

function duration(seconds) {
  const [unit, length] = timeUnit(seconds);
  return `${figure(seconds / length, 3)} ${unit}`;
}

function some(names, count = 3) {
  return names.slice(0, count).join(", ") + (names.length > count ? ` and ${whole(names.length - count)} more` : "");
}
