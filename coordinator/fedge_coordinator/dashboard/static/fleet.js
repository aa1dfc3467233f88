// The screen for a fleet and one of its runs.

const STATES = { waiting: "warn", running: "busy", done: "good", failed: "bad", stopped: "quiet" };
const VERDICTS = { sound: "good", pending: "busy", "no evidence": "quiet", worse: "bad", failed: "bad" };
const ROLLOUTS = { canary: "busy", rolling: "busy", done: "good", stopped: "bad" };

const stateOf = (status) => (status.stopped ? "stopped" : status.state);

class FleetScreen {
  constructor(view) {
    [this.heading, this.banners, this.answers] = [h(".heading"), h(".banners"), h(".answers")];
    this.parts = view.run ? [new ScoreCurves(), new TrafficCurves(), new DomainScores(), new Timeline()] : [];
    this.confusions = new Confusions("Domain");
    [this.models, this.rollout] = [new Card("", "Models"), new Card("", "Rollout")];
    this.table = new DeviceTable();
    const [scores, traffic, domains, timeline] = this.parts.map(({ card }) => card);
    const cards = [
      scores,
      traffic,
      this.models,
      domains,
      this.confusions.card,
      timeline,
      this.rollout,
      this.table.card,
    ];
    this.elements = [this.heading, this.banners, this.answers, ...cards.map((card) => card?.element)];
  }

  update(view) {
    const { status, run } = view;
    document.title = run ? `${status.job} · ${stateOf(status)} · fedge` : "fedge";
    refill(this.heading, [stateOf(status), status.round, status.seconds], () => headingOf(view));
    const banners = bannersOf(view);
    refill(this.banners, banners, () => banners.map((each) => banner(...each)));
    const answers = answersOf(view);
    refill(this.answers, answers, () => answers.map((each) => answer(...each)));
    const each = Object.entries(run?.confusions ?? {});
    this.confusions.show(run?.classes ?? [], [
      ["All unseen domains", run?.confusion],
      ...(each.length > 1 ? each : []),
    ]);
    for (const part of [...this.parts, this.table]) part.update(view);
    if (this.models.showsIf(status.models.length))
      refill(this.models.body, [status.models, status.rollout], () => modelsOf(view));
    if (this.rollout.showsIf(status.rollout))
      refill(this.rollout.body, status.rollout, () => rolloutOf(status.rollout));
  }
}

/** Each is a tone, a title and a text. */
function bannersOf({ status, devices }) {
  const [state, standing] = [stateOf(status), status.continual];
  const alarms = devices.filter((row) => row.trouble === "alarm").map((row) => row.name);
  const cycle = standing && [
    standing.detail,
    standing.verdict,
    standing.run && `its model is run ${standing.run}'s`,
    standing.deploy,
  ];
  return [
    alarms.length > 0 && ["bad", "Alarm", `on ${some(alarms, 5)}`],
    status.detail && [
      state === "running" ? "warn" : STATES[state],
      sentence(state),
      status.detail.replace(RegExp(`^${state};? `), ""),
    ],
    standing && [
      standing.state === "stopped" ? "quiet" : "busy",
      `Standing job ${standing.job}`,
      cycle.filter(Boolean).join("; "),
    ],
    ...status.notes.map((note) => ["quiet", "Note", note]),
  ].filter(Boolean);
}

function modelsOf({ status, run }) {
  const name = leading(run, status.validation) ?? run.metrics[0];
  const [measure, released] = [run.measures[name], status.rollout?.run === status.run ? status.rollout.models : []];
  const row = (model) => [
    clipped("p", model.name),
    model.architecture,
    ...[model.parameters, model.devices, model.held_out].map(whole),
    score(measure, model.validation[name]),
    score(measure, model.holdout[name]),
    released.find((each) => each.name === model.name)?.boards,
  ];
  const numbers = [
    "Parameters",
    "Training devices",
    "Held-out devices",
    `Validation ${measure.title}`,
    `Held-out ${measure.title}`,
    "Boards serving it",
  ];
  return list(
    [["Model", "name"], ["Architecture"], ...numbers.map((title) => [title, "number"])],
    status.models.map(row),
  );
}

function headingOf({ status, run }) {
  if (!run) return h("h1", "No run yet");
  const traits = [
    status.simulated && "simulated",
    status.secure_aggregation && "secure aggregation",
    status.epsilon != null && "differential privacy",
  ];
  const title = h(
    ".title",
    h("h1", status.job),
    pill(STATES[stateOf(status)], stateOf(status)),
    traits.map((trait) => trait && pill("quiet", trait)),
  );
  const models = status.models.length ? [counted(status.models.length, "model")] : [];
  const clock = status.seconds > 0 && `${duration(status.seconds)}${status.simulated ? " simulated" : ""}`;
  const rounds = h("p", h("span", `Round ${whole(status.round)} of ${whole(status.rounds)}`), h("span.quiet", clock));
  return [
    h("", title, h("p.quiet", [`Run ${status.run}`, ...models, ...run.settings].join(" · "))),
    h(".progress", rounds, stack([status.state === "failed" ? "faint" : "first", status.round / status.rounds])),
  ];
}

function rolloutOf(rollout) {
  const places = [
    ["switched", "good"],
    ["pending", "first"],
    ["away", "faint"],
    ["refused", "bad"],
  ];
  const total = sum(places.map(([place]) => rollout[place]));
  const source = rollout.run ? `: run ${rollout.run} in ${rollout.precision}, ${size(rollout.size)}` : "";
  const what = rollout.rollback ? `Back to ${releaseName(rollout.release)}` : sentence(releaseName(rollout.release));
  const canary = ({ name, verdict, detail }) => [clipped("p", name), pill(VERDICTS[verdict], verdict), detail];
  return h(
    ".banners",
    h(".title", h("b", what + source), pill(ROLLOUTS[rollout.state], rollout.state), h("span.quiet", rollout.detail)),
    total > 0 && stack(...places.map(([place, shade]) => [shade, rollout[place] / total])),
    total > 0 &&
      h(
        "p.legend",
        `Boards, as to ${releaseName(rollout.serving)}:`,
        places.map(([place, shade]) => key(shade, `${whole(rollout[place])} ${place}`)),
      ),
    rollout.canaries.length > 0 &&
      list([["Canary", "name"], ["Verdict"], ["Evidence", "quiet"]], rollout.canaries.slice(0, PAGE).map(canary)),
  );
}
