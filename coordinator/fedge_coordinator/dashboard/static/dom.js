// The page's small parts. Strings only ever become text nodes and attribute values, so no name is read as markup.

/** `h("p.quiet", {title}, ...children)`. Children that are false, null or undefined are left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const options = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(options)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, rest);
}

const isContent = (child) => child !== false && child != null && child !== "";

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isContent));
  return element;
}

const drawnFrom = new WeakMap();

/** Fills an element only if its inputs have changed, so that an open menu or selected text outlasts an update. */
function refill(element, inputs, make) {
  const key = JSON.stringify(inputs);
  if (drawnFrom.get(element) !== key) fill(element, make());
  drawnFrom.set(element, key);
}

const clipped = (tag, text) => h(`${tag}.clip`, { title: text }, text);
const pill = (tone, text) => h(`span.pill.${tone}`, text);
const key = (colour, text) => h("span.key", { "--colour": `var(--${colour})` }, text);
const banner = (tone, title, text) => h(`p.banner.${tone}`, h("b", title), " ", h("span", text));

/** A bar of `[colour, share]` parts. */
function stack(...parts) {
  const part = ([colour, share]) =>
    share > 0 && h("i", { style: `--colour: var(--${colour}); width: ${100 * share}%` });
  return h(".stack", parts.map(part));
}

/** `columns` are `[heading, class]`, and each row has a cell for each. A column with no cell filled is left out. */
function list(columns, rows) {
  const used = [...columns.entries()].filter(([at]) => rows.some((row) => isContent(row[at])));
  const headings = used.map(([, [heading, kind]]) => h(kind === "number" ? "th.number" : "th", heading));
  const cellsOf = (row) => used.map(([at, [, kind = ""]]) => h(`td.${kind}`, row[at]));
  const body = rows.map((row) => h("tr", cellsOf(row)));
  return h(".scroll", h("table.list", h("thead", h("tr", headings)), h("tbody", body)));
}

class Card {
  constructor(size, title, ...controls) {
    this.body = h("");
    const header = h(
      "header",
      h("h2", title),
      controls.map((control) => control.element ?? control),
    );
    this.element = h(`section.card.${size}`, header, this.body);
  }

  /** A card with nothing to show is left out. The answers at the top say why. */
  showsIf(wanted) {
    this.element.hidden = !wanted;
    return Boolean(wanted);
  }
}

/** One of several `[value, label]` options: as a row of buttons, or as a menu. A switch that would be long is one. */
class Choice {
  constructor(label, changed, kind = "switch") {
    this.element = h("span", { role: "group", "aria-label": label });
    Object.assign(this, { label, changed, kind });
  }

  offer(options) {
    if (!options.some(([value]) => value === this.value)) this.value = options[0]?.[0];
    this.element.style.display = options.length > 1 ? "" : "none";
    const menu =
      this.kind === "menu" || (this.kind === "switch" && options.map(([, label]) => label).join().length > 36);
    this.element.className = menu ? "menu" : this.kind;
    refill(this.element, options, () => (menu ? this.#menu(options) : this.#buttons(options)));
    const chosen = options.findIndex(([value]) => value === this.value);
    if (menu) this.element.firstChild.selectedIndex = chosen;
    else [...this.element.children].forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
    return this.value;
  }

  #buttons(options) {
    return options.map(([value, label]) => h("button", { click: () => this.#choose(value) }, label));
  }

  #menu(options) {
    const change = ({ target }) => this.#choose(options[target.selectedIndex][0]);
    return h(
      "select",
      { change, "aria-label": this.label },
      options.map(([, label]) => h("option", label)),
    );
  }

  #choose(value) {
    this.value = value;
    this.changed(value);
  }
}

const tip = {
  x: 0,
  y: 0,
  /** `lines` are `[label, value]`. With no title it goes away. */
  show(title, lines = []) {
    const element = document.getElementById("tip");
    element.hidden = !title;
    fill(
      element,
      h("b", title),
      lines.map(([label, value]) => h("p", h("span.quiet", label), h("span", value))),
    );
    element.style.left = "0";
    element.style.left = `${Math.max(4, Math.min(this.x + 14, innerWidth - element.offsetWidth - 20))}px`;
    element.style.top = `${Math.min(this.y + 16, innerHeight - element.offsetHeight - 4)}px`;
  },
};
