const UNITS = ["B", "kB", "MB", "GB", "TB"];

/** With one decimal, as the report and the command line give it. */
export function bytes(count, digits) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), UNITS.length - 1);
  const size = count / 1000 ** power;
  return `${digits ? number(size, digits) : size.toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

export function number(value, digits = 3) {
  return String(Number(value.toPrecision(digits)));
}

export function percent(share, decimals = 0) {
  return `${(100 * share).toFixed(decimals)}%`;
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function secondsBetween(start, end) {
  return ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000;
}

export function ago(time) {
  const minutes = Math.floor(secondsBetween(time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time).toLocaleDateString();
}

export function clock(time) {
  return new Date(time).toLocaleTimeString([], { hourCycle: "h23", timeStyle: "medium" });
}
