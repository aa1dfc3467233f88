// Scores and traffic over a run.

const CURSOR = ["segment", { color: "faint", line_width: 1 }];

/** How to place points along the bottom of a chart: `at(point)`, and the axis for those points. */
function abscissa(kind, points, rounds) {
  if (kind === "round")
    return { at: (point) => point.round, ...around([0, rounds], 0, rounds), words: whole, integers: true };
  const [unit, length] = timeUnit(most(points.map((point) => point.seconds)));
  const at = kind === "time" ? (point) => point.seconds / length : (point) => point.up + point.down;
  const end = most(points.map(at));
  return { at, ...around([0, end], 0, end), words: kind === "time" ? (value) => `${figure(value)} ${unit}` : size };
}

class ScoreCurves {
  constructor() {
    this.metric = new Choice("Metric", () => this.update(this.view));
    this.across = new Choice("Horizontal axis", () => this.update(this.view));
    this.card = new Card("two-thirds", "Scores", this.metric, this.across);
    const layers = {
      cursor: CURSOR,
      validation: ["line", { color: "first", line_width: 2, line_join: "round" }],
      holdout: ["line", { color: "second", line_width: 1.5, line_dash: [5, 4] }],
      latest: ["scatter", { color: "first", size: 6 }],
      scored: ["scatter", { color: "second", size: 6 }],
    };
    this.chart = new Chart("Scores over the run", layers, (x) => this.#pointed(x), { height: 240 });
    this.legend = h("p.legend");
    fill(this.card.body, this.chart.element, this.legend);
  }

  update(view) {
    const { run, status } = (this.view = view);
    const all = [...run.curves.validation, ...run.curves.holdout];
    const names = run.metrics.filter((name) => all.some((point) => name in point.metrics));
    if (!this.card.showsIf(names.length)) return;
    const name = this.metric.offer(names.map((each) => [each, sentence(run.measures[each].title)]));
    const across = this.across.offer([
      ["round", "Round"],
      ["time", "Time"],
      ["bytes", "Bytes"],
    ]);
    const [measure, x] = [
      run.measures[name],
      (this.x = abscissa(across, [...all, ...run.curves.rounds], status.rounds)),
    ];
    const having = (points) => points.filter((point) => point.metrics[name] != null);
    this.curves = [
      ["Validation", "first", having(run.curves.validation)],
      ["Held out", "second", having(run.curves.holdout)],
    ];
    const [validation, holdout] = this.curves.map(([, , points]) =>
      points.map((point) => [x.at(point), point.metrics[name]]),
    );
    const values = [...validation, ...holdout].map(([, y]) => y);
    this.y = { ...around(values, Math.min(0, least(values)), measure.share ? 1 : Infinity), words: scoreTick(measure) };
    const scored = holdout.length > 40 ? holdout.slice(-1) : holdout;
    this.chart.draw({ x, y: this.y }, { validation, holdout, latest: validation.slice(-1), scored });
    const keys = [
      validation.length > 0 && key("first", "Validation, on the training devices"),
      holdout.length > 0 && key("second", "Held-out domains"),
    ];
    fill(this.legend, keys);
  }

  #pointed(x) {
    const [name, at] = [this.metric.value, this.x.at];
    const near = nearest(
      this.curves.flatMap(([, , points]) => points),
      (point) => Math.abs(at(point) - x),
    );
    this.chart.set("cursor", [[at(near), this.y.start, at(near), this.y.end]]);
    const scores = this.curves.flatMap(([label, shade, points]) =>
      points
        .filter((point) => point.round === near.round)
        .map((point) => [key(shade, label), score(this.view.run.measures[name], point.metrics[name])]),
    );
    return [
      `Round ${near.round}`,
      [...scores, ["Time", duration(near.seconds)], ["Traffic", size(near.up + near.down)]],
    ];
  }
}

class TrafficCurves {
  constructor() {
    this.across = new Choice("Horizontal axis", () => this.update(this.view));
    this.card = new Card("third", "Traffic", this.across);
    const layers = {
      down: ["varea", { color: "third", fill_alpha: 0.22 }],
      up: ["varea", { color: "second", fill_alpha: 0.22 }],
      downLine: ["line", { color: "third", line_width: 2 }],
      upLine: ["line", { color: "second", line_width: 2 }],
      cursor: CURSOR,
    };
    this.chart = new Chart("Traffic over the run", layers, (x) => this.#pointed(x), { height: 240 });
    fill(
      this.card.body,
      this.chart.element,
      h("p.legend", key("third", "Down to devices"), key("second", "Up, stacked on it")),
    );
  }

  update(view) {
    const points = (this.view = view).run.curves.rounds;
    if (!this.card.showsIf(points.length > 1)) return;
    const x = (this.x = abscissa(
      this.across.offer([
        ["round", "Round"],
        ["time", "Time"],
      ]),
      points,
      view.status.rounds,
    ));
    const rows = (ys) => points.map((point) => [x.at(point), ...ys(point)]);
    this.top = 1.06 * most(points.map(({ up, down }) => up + down));
    this.chart.draw(
      { x, y: { start: -0.02 * this.top, end: this.top, words: size } },
      {
        down: rows(({ down }) => [0, down]),
        up: rows(({ up, down }) => [down, up + down]),
        downLine: rows(({ down }) => [down]),
        upLine: rows(({ up, down }) => [up + down]),
      },
    );
  }

  #pointed(x) {
    const near = nearest(this.view.run.curves.rounds, (point) => Math.abs(this.x.at(point) - x));
    this.chart.set("cursor", [[this.x.at(near), 0, this.x.at(near), this.top]]);
    return [
      `By round ${near.round}`,
      [
        [key("second", "Up"), size(near.up)],
        [key("third", "Down"), size(near.down)],
      ],
    ];
  }
}
