// An answer as elements. All text goes in as text, never as markup.

const MOST_ROWS = 20;
const MOST_CHARACTERS = 300;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

export const prose = (text) => element("p", { className: "prose", dir: "auto" }, text);

const headline = (text) => element("p", { className: "headline", dir: "auto" }, text);

function brief(value) {
  if (typeof value === "number") return String(Number(value.toPrecision(6)));
  const text = Array.isArray(value)
    ? `[${value.slice(0, MOST_ROWS).map(brief).join(", ")}${value.length > MOST_ROWS ? ", …" : ""}]`
    : String(value);
  return text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
}

function table(entries, cells = (value) => [element("td", {}, brief(value))]) {
  const row = ([name, value]) => element("tr", {}, element("th", {}, name), ...cells(value));
  return element("table", {}, ...entries.map(row));
}

function bars(shares) {
  const likeliest = Object.entries(shares).sort((a, b) => b[1] - a[1]);
  return table(likeliest.slice(0, MOST_ROWS), (share) => {
    const bar = element("div");
    bar.style.width = `${100 * share}%`;
    const percent = element("td", {}, `${(100 * share).toFixed(1)}%`);
    return [element("td", { className: "bar" }, bar), percent];
  });
}

function chips(tokens, tags = []) {
  const chip = (token, n) => {
    const tag = element("small", {}, tags[n] ?? "");
    return element("span", { className: tags[n] === "O" ? "outside" : "" }, token, tag);
  };
  return element("div", { className: "chips" }, ...tokens.map(chip));
}

function cells(values) {
  const cell = (value, n) => {
    const made = element("span", { title: `${n}: ${brief(value)}` });
    made.style.opacity = 0.08 + 0.92 * value;
    return made;
  };
  return element("div", { className: "cells" }, ...values.map(cell));
}

export function shown(answer) {
  if (answer.probabilities) {
    const chosen = answer.labels?.join(", ") ?? answer.label;
    return [...(chosen === undefined ? [] : [headline(chosen)]), bars(answer.probabilities)];
  }
  if (answer.tags) return [answer.words ? chips(answer.words) : chips(answer.tokens, answer.tags)];
  if (answer.items) return [table(answer.items.map((item, n) => [item, answer.ratings[n]]))];
  if (answer.features) return [cells(answer.features)];
  if ("translation" in answer) return [headline(answer.translation)];
  return [table(Object.entries(answer.outputs ?? answer))];
}
