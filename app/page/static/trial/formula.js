// Evaluates the conditions in a model's `constraints`, which are written as in Python: `Mod(height, 8) == 0`.

const modulo = (a, b) => ((a % b) + b) % b;
/** Each operator's precedence and meaning. */
const BINARY = {
  "|": [1, (a, b) => a || b],
  "&": [2, (a, b) => a && b],
  "==": [3, (a, b) => a === b],
  "!=": [3, (a, b) => a !== b],
  "<=": [3, (a, b) => a <= b],
  ">=": [3, (a, b) => a >= b],
  "<": [3, (a, b) => a < b],
  ">": [3, (a, b) => a > b],
  "+": [4, (a, b) => a + b],
  "-": [4, (a, b) => a - b],
  "*": [5, (a, b) => a * b],
  "/": [5, (a, b) => a / b],
  "//": [5, (a, b) => Math.floor(a / b)],
  "%": [5, modulo],
  "**": [7, Math.pow],
};
const UNARY = { "-": (a) => -a, "~": (a) => !a };
const UNARY_PRECEDENCE = 6;
const FUNCTIONS = new Map(
  Object.entries({
    Mod: modulo,
    Max: Math.max,
    Min: Math.min,
    Abs: Math.abs,
    Eq: BINARY["=="][1],
    Ne: BINARY["!="][1],
    floor: Math.floor,
    FloorToInt: Math.floor,
    ceiling: Math.ceil,
    CeilToInt: Math.ceil,
    Int: Math.trunc,
    Float: Number,
    TrueDiv: BINARY["/"][1],
    IntTrueDiv: BINARY["/"][1],
    sqrt: Math.sqrt,
  }),
);

/** An axis's name may hold anything, so the known names are tried first. */
function tokensOf(text, names) {
  const escaped = [...names].sort((a, b) => b.length - a.length).map((name) => name.replace(/[^\w ]/g, "\\$&"));
  const patterns = [...escaped.map((name) => `${name}(?!\\w)`), /[\w.]+|\*\*|\/\/|[=!<>]=|\S/.source];
  return text.match(new RegExp(patterns.join("|"), "g")) ?? [];
}

/** Gives the `names` that the text uses and `holds(sizes)`, for a Map of sizes; or null if it is not understood. */
export function parseCondition(text, names) {
  const [tokens, used] = [tokensOf(text, names), new Set()];
  let isUnderstood = true;
  const expect = (token) => (isUnderstood &&= tokens.shift() === token);

  function operand() {
    const token = tokens.shift();
    if (names.has(token)) return used.add(token) && ((sizes) => sizes.get(token));
    if (token === "(") return bracketed()[0];
    if (Object.hasOwn(UNARY, token)) return applied(UNARY[token], [expression(UNARY_PRECEDENCE)]);
    if (FUNCTIONS.has(token) && expect("(")) return applied(FUNCTIONS.get(token), bracketed());
    isUnderstood &&= !Number.isNaN(Number(token));
    return () => Number(token);
  }

  function bracketed() {
    const terms = [expression(0)];
    while (tokens[0] === "," && tokens.shift()) terms.push(expression(0));
    expect(")");
    return terms;
  }

  function expression(above) {
    let left = operand();
    while (BINARY[tokens[0]]?.[0] > above) {
      const [precedence, meaning] = BINARY[tokens.shift()];
      left = applied(meaning, [left, expression(precedence)]);
    }
    return left;
  }

  const holds = expression(0);
  return isUnderstood && !tokens.length ? { text, names: [...used], holds } : null;
}

const applied = (meaning, terms) => (sizes) => meaning(...terms.map((term) => term(sizes)));
