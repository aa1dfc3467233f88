// All use of BokehJS. It draws numbers only: names and tooltips are the page's own elements.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** A plot of layers, each `name: [glyph, style]`. A layer's data is columns named as that glyph's coordinates. */
class Chart {
  static COORDINATES = {
    line: ["x", "y"],
    scatter: ["x", "y"],
    varea: ["x", "y1", "y2"],
    quad: ["left", "right", "top", "bottom"],
    segment: ["x0", "y0", "x1", "y1"],
  };
  static shown = [];

  static removeAll() {
    for (const view of Chart.shown.splice(0)) view.then((found) => found.remove());
  }

  /** `pointed(x, y)` gives the tooltip's title and lines, if there is one at that place. */
  constructor(label, layers, pointed, options) {
    const point = (event) => this.#point(event, pointed);
    const events = { pointermove: point, pointerdown: point, mouseleave: () => this.#leave() };
    this.element = h("", { role: "img", "aria-label": label, ...events });
    this.figure = Bokeh.Plotting.figure({
      sizing_mode: "stretch_width",
      tools: [],
      toolbar_location: null,
      context_menu: null,
      x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_right: 24,
      ...options,
    });
    this.#dress();
    this.sources = {};
    for (const [name, [glyph, { color, ...style }]] of Object.entries(layers)) {
      const fields = Chart.COORDINATES[glyph];
      const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(fields.map((field) => [field, []])) });
      const coordinates = Object.fromEntries(fields.map((field) => [field, { field }]));
      this.figure[glyph]({ ...coordinates, source, color: colour(color), ...style });
      this.sources[name] = { source, fields };
    }
  }

  /** `axes` has x and y, each `{start, end, words}`. `layers` has rows of coordinates, in their glyph's order. */
  draw(axes, layers) {
    for (const [name, { start, end, words, integers }] of Object.entries(axes)) {
      for (const axis of this.figure[`${name}axes`]) {
        axis.formatter.doFormat = (ticks) => ticks.map(words);
        axis.ticker.min_interval = integers ? 1 : 0;
      }
      this.figure[`${name}_range`].setv({ start, end, reset_start: start, reset_end: end });
    }
    for (const [name, rows] of Object.entries(layers)) this.set(name, rows);
    if (!this.drawn)
      Chart.shown.push(Bokeh.Plotting.show(this.figure, this.element).then((view) => (this.view = view)));
    this.drawn = true;
  }

  set(name, rows) {
    const { source, fields } = this.sources[name];
    source.data = Object.fromEntries(fields.map((field, at) => [field, Float64Array.from(rows, (row) => row[at])]));
  }

  #point({ x, y }, pointed) {
    const [frame, { left, top }] = [this.view?.frame, this.element.getBoundingClientRect()];
    const found =
      frame?.bbox.contains(x - left, y - top) && pointed(frame.x_scale.invert(x - left), frame.y_scale.invert(y - top));
    if (found) tip.show(...found);
    else this.#leave();
  }

  #leave() {
    tip.show();
    if (this.sources.cursor?.source.data.x0.length) this.set("cursor", []);
  }

  #dress() {
    for (const axis of this.figure.axes) {
      axis.setv({
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_tick_out: 2,
        major_label_text_color: colour("soft"),
        major_label_text_font: getComputedStyle(document.body).fontFamily,
        major_label_text_font_size: "11px",
      });
      axis.ticker.desired_num_ticks = innerWidth < 560 ? 3 : 4;
    }
    this.figure.xgrid.grid_line_color = null;
    this.figure.ygrid.grid_line_color = colour("line");
  }
}

/** A chart with a named row for each thing. Row n lies between n and n + 1. */
class Lanes {
  constructor(label, layers, pointed, lane) {
    const options = { frame_height: lane, min_border_top: 0, min_border_left: 20, y_axis_location: null };
    this.chart = new Chart(label, layers, pointed, options);
    this.chart.figure.ygrid.grid_line_color = null;
    this.names = h("");
    this.lane = lane;
    this.element = h(".lanes", { "--lane": `${lane}px` }, this.names, this.chart.element);
  }

  draw(names, x, layers) {
    refill(this.names, names, () => names.map((name) => clipped("p", name)));
    this.chart.figure.setv({ frame_height: this.lane * names.length, height: this.lane * names.length + 26 });
    this.chart.draw({ x, y: { start: names.length, end: 0 } }, layers);
  }
}

/** A range that holds the values, with some room around them. */
function around(values, floor = -Infinity, ceiling = Infinity) {
  const [low, high] = [least(values), most(values)];
  const room = 0.06 * (high - low || Math.abs(high) || 1);
  return { start: Math.max(low - room, floor - room / 3), end: Math.min(high + room, ceiling + room / 3) };
}

function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}
