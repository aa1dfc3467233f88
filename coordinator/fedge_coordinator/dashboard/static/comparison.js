// The screen for a comparison of methods on domains that they never saw.

class ComparisonScreen {
  constructor() {
    [this.heading, this.banners, this.answers] = [h(".heading"), h(".banners"), h(".answers")];
    const layers = {
      range: ["segment", { color: "line", line_width: 2 }],
      domains: ["scatter", { color: "faint", size: 7, line_color: null, fill_alpha: 0.7 }],
      worst: ["scatter", { color: "second", size: 8, line_color: null }],
      means: ["scatter", { color: "first", marker: "diamond", size: 17, line_color: null }],
    };
    this.lanes = new Lanes("Each method's score on each domain", layers, (x, y) => this.#pointed(x, y), 40);
    this.lanes.chart.figure.xgrid.grid_line_color = colour("well");
    [this.plot, this.table] = [new Card("", "Scores on unseen domains"), new Card("", "Standings")];
    fill(
      this.plot.body,
      this.lanes.element,
      h("p.legend", key("first", "Mean"), key("faint", "A domain"), key("second", "The worst domain")),
    );
    this.domains = new Card("half", "By domain");
    this.confusions = new Confusions("Method");
    const cards = [this.plot, this.table, this.domains, this.confusions.card];
    this.elements = [this.heading, this.banners, this.answers, ...cards.map((card) => card.element)];
  }

  update(view) {
    const { comparison, measure, failures } = view;
    const standings = Object.entries(comparison.standings);
    Object.assign(this, { standings, measure });
    document.title = `${comparison.job} · comparison · fedge`;
    const folds = Object.values(comparison.folds);
    const counts = [
      counted(folds.flat().length, "unseen domain"),
      counted(folds.length, "fold"),
      counted(comparison.seeds.length, "seed"),
    ];
    const title = h(
      ".title",
      h("h1", comparison.job),
      pill("busy", "comparison"),
      comparison.simulated && pill("quiet", "simulated"),
    );
    fill(this.heading, h("", title, h("p.quiet", counts.join(" · "))));
    fill(this.banners, [
      failures.map(([method, reason, count]) =>
        banner("bad", `${counted(count, "trial")} of ${method} failed`, reason),
      ),
      comparison.notes.map((note) => banner("quiet", "Note", note)),
    ]);
    for (const card of [this.plot, this.table, this.domains]) card.showsIf(standings.length);
    const matrices = standings.map(([name, each]) => [name, each.confusion]).filter(([, cells]) => cells.length);
    this.confusions.show(comparison.classes, matrices);
    if (!standings.length) return;
    fill(
      this.answers,
      winners(view, measure).map((each) => answer(...each)),
    );
    fill(this.table.body, standingsOf(view, measure));
    fill(this.domains.body, domainsOf(standings, measure));
    this.#draw(
      standings.map(([, each]) => each),
      measure,
    );
  }

  #draw(standings, measure) {
    const scores = standings.map((each) => Object.values(each.domains));
    const x = {
      ...around(scores.flat(), Math.min(0, least(scores.flat())), measure.share ? 1 : Infinity),
      words: scoreTick(measure),
    };
    this.lanes.draw(
      this.standings.map(([name]) => name),
      x,
      {
        range: scores.map((values, row) => [least(values), row + 0.5, most(values), row + 0.5]),
        domains: scores.flatMap((values, row) => values.map((value) => [value, row + 0.5])),
        worst: standings.map((each, row) => [each.worst, row + 0.5]),
        means: standings.map((each, row) => [each.mean, row + 0.5]),
      },
    );
  }

  #pointed(x, y) {
    const [name, standing] = this.standings[Math.floor(y)] ?? [];
    if (!standing) return null;
    const [domain, value] = nearest(Object.entries(standing.domains), ([, each]) => Math.abs(each - x));
    return [
      name,
      [
        [domain, score(this.measure, value)],
        ["Mean", score(this.measure, standing.mean)],
      ],
    ];
  }
}

/** Against the reference: a tone and a word. It is clear only if the interval leaves out zero. */
function verdictOf({ mean, margin }, measure) {
  if (margin == null || Math.abs(mean) <= margin) return ["quiet", "not clear"];
  return mean > 0 === measure.share ? ["good", "better"] : ["bad", "worse"];
}

function winners({ comparison, baselines }, measure) {
  const methods = Object.entries(comparison.standings).filter(([name]) => !baselines.includes(name));
  if (!methods.length) return [];
  const best = (loss, among = methods) => nearest(among, ([, each]) => loss(each));
  const [first, top] = best((each) => errorOf(measure, each.mean));
  const [safest, safe] = best((each) => errorOf(measure, each.worst));
  const [cheapest, cheap] = best((each) => each.bytes || Infinity);
  // Differences are from the reference. Where that is itself the best, it is held against the next best.
  const others = methods.filter(([, each]) => each.difference);
  const [next, near] = others.length ? best((each) => errorOf(measure, each.mean), others) : [];
  const [rival, lead] =
    first === comparison.reference
      ? [next, near && { ...near.difference, mean: -near.difference.mean }]
      : [comparison.reference, top.difference];
  const [tone, word] = lead ? verdictOf(lead, measure) : [];
  const doubt = top.failed || comparison.standings[rival]?.failed ? ", with failed trials" : "";
  const against = lead && [
    tone,
    `${gap(measure, lead.mean)}${measure.share ? " points" : ""} against ${rival}: ${word}${doubt}`,
  ];
  return [
    [
      "Which scores best?",
      { value: first, lines: [`${score(measure, top.mean)} ${measure.title}, the mean over domains`, against] },
    ],
    [
      "Which is best on its worst domain?",
      { value: safest, lines: [`${score(measure, safe.worst)} on ${safe.worst_domain}`] },
    ],
    ["Which costs least?", { value: cheapest, lines: [`${size(cheap.bytes)} and ${duration(cheap.seconds)} a run`] }],
  ];
}

function standingsOf({ comparison, baselines, choices }, measure) {
  const spread = (value) => value != null && gap(measure, value).slice(1);
  const settings = (each) =>
    Object.entries(each)
      .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
      .join(" ");
  const row = ([name, { difference: against, ...each }]) => [
    [clipped("p", name), each.failed > 0 && pill("bad", `${each.failed} of ${each.trials} failed`)],
    h("b", score(measure, each.mean)),
    spread(each.spread),
    spread(each.seed_spread),
    score(measure, each.worst),
    against
      ? gap(measure, against.mean) + (against.margin == null ? "" : ` ± ${spread(against.margin)}`)
      : h("span.quiet", name === comparison.reference && "reference"),
    against && `${against.wins} of ${against.domains}`,
    against && pill(...verdictOf(against, measure)),
    !baselines.includes(name) && size(each.bytes),
    !baselines.includes(name) && duration(each.seconds),
    Object.hasOwn(choices, name) && choices[name].slice(0, 4).map((chosen) => h("p", settings(chosen))),
  ];
  const numbers = (...titles) => titles.map((title) => [title, "number"]);
  const columns = [
    ["Method", "name"],
    ...numbers(sentence(measure.title), "SD, domains", "SD, seeds", "Worst", "Difference", "Domains won"),
    ["Verdict"],
    ...numbers("Traffic", "Fleet time"),
    ["Chosen by validation", "quiet"],
  ];
  const legend = `Differences are from ${comparison.reference}${measure.share ? ", in points" : ""}, with their 95% intervals.`;
  return [list(columns, Object.entries(comparison.standings).map(row)), h("p.legend", legend)];
}

function domainsOf(standings, measure) {
  const domains = Object.entries(standings[0][1].domains).sort(
    (a, b) => errorOf(measure, b[1]) - errorOf(measure, a[1]),
  );
  const row = ([domain]) => {
    const scores = standings.map(([, each]) => (Object.hasOwn(each.domains, domain) ? each.domains[domain] : null));
    const best = nearest(
      scores.filter((value) => value != null),
      (value) => errorOf(measure, value),
    );
    return [
      clipped("p", domain),
      ...scores.map((value) => h(value === best ? "b" : "span.quiet", score(measure, value))),
    ];
  };
  const columns = [["Domain"], ...standings.map(([name]) => [name, "number"])];
  const table = list(columns, domains.slice(0, MOST_DOMAINS).map(row));
  table.style.maxHeight = "360px";
  return [
    table,
    h(
      "p.legend",
      domains.length > MOST_DOMAINS ? `The hardest ${MOST_DOMAINS} of ${whole(domains.length)}.` : "The hardest first.",
    ),
  ];
}
