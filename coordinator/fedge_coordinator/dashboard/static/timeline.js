// Where each device's time went, in the last few phases.

const MOST_LANES = 24;
const STAGES = [
  ["download", "third", "Download"],
  ["work", "first", "Training"],
  ["upload", "second", "Upload"],
];
const PHASES = { train: "Round", score: "Scoring of round" };

const phaseName = ({ kind, round }) =>
  kind === "survey" ? "Survey" : `${PHASES[kind] ?? "Calibration of round"} ${round}`;

class Timeline {
  constructor() {
    const redraw = () => this.update(this.view);
    this.width = new Choice("Phases shown", redraw);
    this.width.value = innerWidth < 700 ? 1 : 5;
    this.earlier = h("button", { click: () => this.#move(-1), "aria-label": "Earlier" }, "‹");
    this.later = h("button", { click: () => this.#move(1), "aria-label": "Later" }, "›");
    this.card = new Card("", "Timeline", this.width, this.earlier, this.later);
    const layers = {
      edges: ["segment", { color: "line", line_width: 1 }],
      ...Object.fromEntries(STAGES.map(([name, color]) => [name, ["quad", { color, line_color: null }]])),
      absent: ["scatter", { color: "bad", marker: "x", size: 8, line_width: 2 }],
    };
    this.lanes = new Lanes("Each device's download, training and upload", layers, (x, y) => this.#pointed(x, y), 18);
    this.caption = h("span");
    const keys = STAGES.map(([, shade, label]) => key(shade, label));
    fill(
      this.card.body,
      this.lanes.element,
      h("p.legend", keys, h("span", h("b.bad", "× "), "Left out"), this.caption),
    );
  }

  update(view) {
    const all = (this.view = view).run.timeline;
    if (!this.card.showsIf(all.some((span) => span.timings.length || span.absent.length))) return;
    const width = this.width.offer([
      [1, "1 round"],
      [5, "5"],
      [20, "20"],
    ]);
    // Until it is moved, it follows the latest round of training.
    const latest = all.findLastIndex((span) => span.kind === "train");
    const held = this.until == null ? latest : all.findLastIndex((span, at) => !at || span.end <= this.until);
    this.last = held < 0 ? all.length - 1 : held;
    const spans = all.slice(Math.max(0, this.last + 1 - width), this.last + 1);
    this.earlier.disabled = spans[0] === all[0];
    this.later.disabled = this.last === all.length - 1;
    this.#draw(spans);
  }

  #move(way) {
    const all = this.view.run.timeline;
    const last = Math.min(Math.max(this.last + way * this.width.value, 0), all.length - 1);
    this.until = last === all.length - 1 && all[last].kind === "train" ? null : all[last].end;
    this.update(this.view);
  }

  #draw(spans) {
    const tasks = spans.flatMap((span) => [
      ...span.absent.map(([name, reason]) => ({ span, name, reason, times: [span.end], length: Infinity })),
      ...span.timings.map(([name, start, download, work, upload]) => {
        const times = [start, start + download, start + download + work, start + download + work + upload];
        return { span, name, times: times.map((time) => time / 1000), length: download + work + upload };
      }),
    ]);
    // Those left out get a third of the rows at most, unless there are no others.
    const distinct = (some) => [...new Set(some.map((task) => task.name))];
    const absent = distinct(tasks.filter((task) => task.reason != null));
    const timed = distinct(tasks.filter((task) => task.reason == null).sort((a, b) => b.length - a.length));
    const everyone = [...new Set([...absent.slice(0, MOST_LANES / 3), ...timed, ...absent])];
    this.names = everyone.slice(0, MOST_LANES);
    this.tasks = tasks.map((task) => ({ ...task, row: this.names.indexOf(task.name) })).filter((task) => task.row >= 0);

    // A late task began before its round. It is shown whole where that is the only one.
    const starts = spans.length > 1 ? [] : this.tasks.map((task) => task.times[0]);
    const [start, end] = [least([spans[0].start, ...starts]), spans.at(-1).end];
    const [unit, length] = timeUnit(end - start);
    const at = (this.at = (seconds) => (seconds - start) / length);
    const done = this.tasks.filter((task) => task.reason == null);
    const stage = (index) =>
      done.map(({ times, row }) => [at(times[index]), at(times[index + 1]), row + 0.2, row + 0.8]);
    const x = { start: -0.002 * at(end), end: 1.01 * at(end) || 1, words: (value) => `${figure(value)} ${unit}` };
    this.lanes.draw(this.names.length ? this.names : [""], x, {
      edges: [spans[0].start, ...spans.map((span) => span.end)].map((time) => [
        at(time),
        0,
        at(time),
        this.names.length,
      ]),
      ...Object.fromEntries(STAGES.map(([name], index) => [name, stage(index)])),
      absent: this.tasks.filter((task) => task.reason != null).map(({ times, row }) => [at(times[0]), row + 0.5]),
    });
    const partial = everyone.length > MOST_LANES || spans.some((span) => span.counted > span.timings.length);
    const range =
      spans.length > 1 ? `${phaseName(spans[0])} to ${phaseName(spans.at(-1)).toLowerCase()}` : phaseName(spans[0]);
    this.caption.textContent = `${range}; ${partial ? "some of the devices, " : ""}the slowest first`;
  }

  #pointed(x, y) {
    const distance = ({ times }) => Math.max(this.at(times[0]) - x, x - this.at(times.at(-1)));
    const task = nearest(
      this.tasks.filter(({ row }) => row === Math.floor(y)),
      distance,
    );
    if (!task) return null;
    const { name, span, reason, times } = task;
    const stages = () => STAGES.map(([, shade, label], at) => [key(shade, label), duration(times[at + 1] - times[at])]);
    return [name, [[phaseName(span), ""], ...(reason == null ? stages() : [["Left out", reason]])]];
  }
}
