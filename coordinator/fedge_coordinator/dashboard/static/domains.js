// Results on the held-out domains: each one's score, and which classes are taken for which.

const MOST_DOMAINS = 200,
  MOST_CLASSES = 20,
  ROOMY_CLASSES = 12,
  MOST_MISTAKES = 10;

class DomainScores {
  constructor() {
    this.metric = new Choice("Metric", () => this.update(this.view));
    this.card = new Card("half", "Unseen domains", this.metric);
  }

  update(view) {
    const { status, run } = (this.view = view);
    const domains = Object.values(status.holdout_domains);
    const names = run.metrics.filter((name) => domains.some((metrics) => name in metrics));
    if (!this.card.showsIf(names.length)) return;
    const name = this.metric.offer(names.map((each) => [each, sentence(run.measures[each].title)]));
    const [measure, scores] = [run.measures[name], ranked(status.holdout_domains, name, run.measures[name])];
    const full = measure.share ? 1 : scores[0][1];
    const bar = ([domain, value]) => [
      clipped("span", domain),
      stack(["second", value / full]),
      h("b", score(measure, value)),
      h("span.quiet", Object.hasOwn(run.sizes, domain) && counted(run.sizes[domain], "sample")),
    ];
    const shown =
      scores.length > MOST_DOMAINS ? `The worst ${MOST_DOMAINS} of ${whole(scores.length)}` : "The worst first";
    refill(this.card.body, [scores, status.holdout_round], () => [
      h(".bars.scroll", scores.slice(0, MOST_DOMAINS).map(bar)),
      h(
        "p.legend",
        `${shown}, with the model of round ${status.holdout_round}. Together: ${score(measure, status.holdout[name])}.`,
      ),
    ]);
  }
}

class Confusions {
  constructor(label) {
    this.which = new Choice(label, () => this.show(this.classes, this.matrices), "menu");
    this.card = new Card("half", "Confusion", this.which);
  }

  /** `matrices` are `[name, cells]`, and each cell is true class, answer and count. */
  show(classes, matrices) {
    if (!this.card.showsIf(classes.length && matrices[0]?.[1].length)) return;
    Object.assign(this, { classes, matrices });
    const [, cells] = matrices[this.which.offer(matrices.map(([name], at) => [at, name]))];
    refill(this.card.body, [classes, cells], () => {
      const totals = [];
      for (const [truth, , count] of cells) totals[truth] = (totals[truth] ?? 0) + count;
      const names = Array.from(
        { length: Math.max(classes.length, 1 + most(cells.flatMap(([a, b]) => [a, b]))) },
        (_, at) => classes[at] ?? "other",
      );
      return (names.length > MOST_CLASSES ? mistakes : matrix)(names, cells, totals);
    });
  }
}

function matrix(classes, cells, totals) {
  const counts = new Map(cells.map(([truth, given, count]) => [`${truth} ${given}`, count]));
  const cell = (truth, given) => {
    const count = counts.get(`${truth} ${given}`) ?? 0;
    const share = count / (totals[truth] || 1);
    const lines = [
      ["Taken for", classes[given]],
      ["Count", `${whole(count)} of ${whole(totals[truth] ?? 0)}`],
    ];
    const options = {
      "--colour": `var(--${truth === given ? "first" : "bad"})`,
      "--share": `${100 * share ** 0.7}%`,
      pointermove: () => tip.show(classes[truth], lines),
      pointerleave: () => tip.show(),
    };
    return h(share > 0.62 ? "td.strong" : "td", options, count > 0 && (share < 0.005 ? "<1" : Math.round(100 * share)));
  };
  const head = h(
    "tr",
    h("th"),
    classes.map((name, at) => h("th", { title: name, scope: "col" }, at + 1)),
  );
  const row = (name, truth) =>
    h(
      "tr",
      h("th", { scope: "row" }, clipped("p", `${truth + 1}\u2002${name}`)),
      classes.map((_, given) => cell(truth, given)),
    );
  return [
    h(
      ".scroll",
      h(
        `table.matrix.${classes.length > ROOMY_CLASSES ? "dense" : ""}`,
        h("thead", head),
        h("tbody", classes.map(row)),
      ),
    ),
    h("p.legend", "Each row is a true class, and shows in percent what it was taken for."),
  ];
}

function mistakes(classes, cells, totals) {
  const wrong = cells.filter(([truth, given]) => truth !== given).sort((a, b) => b[2] - a[2]);
  const row = ([truth, given, count]) => [
    clipped("p", classes[truth]),
    clipped("p", classes[given]),
    whole(count),
    percent(count / totals[truth], 0),
  ];
  return [
    list(
      [["Class"], ["Taken for"], ["Times", "number"], ["Of the class", "number"]],
      wrong.slice(0, MOST_MISTAKES).map(row),
    ),
    h("p.legend", `The commonest mistakes among ${classes.length} classes.`),
  ];
}
