// Reads the service's JSON without losing digits.

const MAY_HOLD_LONG_INTEGER = /(?<![\d.])\d{16,}(?![\d.e])/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.e+-]*/g;

const isTooLong = (token) => /^-?\d{16,}$/.test(token) && !Number.isSafeInteger(Number(token));

/** An integer past 2^53, which a JavaScript number would round, becomes a string of its digits. */
export function parseExactly(text) {
  if (!MAY_HOLD_LONG_INTEGER.test(text)) return JSON.parse(text);
  return JSON.parse(text.replace(STRING_OR_NUMBER, (token) => (isTooLong(token) ? `"${token}"` : token)));
}
