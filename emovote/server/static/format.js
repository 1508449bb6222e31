// Formatting of numbers and times.

/** A probability below 1 is never rounded to 100%. */
export const formatPercent = (fraction) =>
  fraction >= 0.995 && fraction < 1 ? ">99%" : `${Math.round(100 * fraction)}%`;

export const formatCount = (count) => count.toLocaleString("en");

export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatRating = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3, useGrouping: false });

export const formatSigned = (value) =>
  value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2, signDisplay: "exceptZero" });

/** Format `seconds` as m:ss.t, such as 1:15.3 for 75.31. */
export function formatTime(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export const formatTimeRange = (start, end) => `${formatTime(start ?? 0)} – ${end === null ? "end" : formatTime(end)}`;
