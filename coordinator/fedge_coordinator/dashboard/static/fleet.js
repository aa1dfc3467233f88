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
    this.rollout = new Card("", "Rollout");
    this.table = new DeviceTable();
    const cards = this.parts.map(({ card }) => card);
    cards.splice(3, 0, this.confusions.card);
    cards.push(this.rollout, this.table.card);
    this.elements = [this.heading, this.banners, this.answers, ...cards.map((card) => card.element)];
  }

  update(view) {
    const { status, run } = view;
    document.title = run ? `${status.job} · ${stateOf(status)} · fedge` : "fedge";
    refill(this.heading, [stateOf(status), status.round, status.seconds], () => headingOf(view));
    refill(this.banners, [stateOf(status), status.detail, status.notes], () => [
      status.detail && banner(status.state === "running" ? "warn" : STATES[stateOf(status)], sentence(stateOf(status)), status.detail),
      status.notes.map((note) => banner("quiet", "Note", note)),
    ]);
    const answers = answersOf(view);
    refill(this.answers, answers, () => answers.map((each) => answer(...each)));
    const each = Object.entries(run?.confusions ?? {});
    this.confusions.show(run?.classes ?? [], [["All unseen domains", run?.confusion], ...(each.length > 1 ? each : [])]);
    for (const part of [...this.parts, this.table]) part.update(view);
    if (this.rollout.showsIf(status.rollout)) refill(this.rollout.body, status.rollout, () => rolloutOf(status.rollout));
  }
}

function headingOf({ status, run }) {
  if (!run) return h("h1", "No run yet");
  const traits = [status.simulated && "simulated", status.secure_aggregation && "secure aggregation", status.epsilon != null && "differential privacy"];
  const title = h(".title", h("h1", status.job), pill(STATES[stateOf(status)], stateOf(status)), traits.map((trait) => trait && pill("quiet", trait)));
  const clock = status.seconds > 0 && `${duration(status.seconds)}${status.simulated ? " simulated" : ""}`;
  const rounds = h("p", h("span", `Round ${whole(status.round)} of ${whole(status.rounds)}`), h("span.quiet", clock));
  return [
    h("", title, h("p.quiet", [`Run ${status.run}`, ...run.settings].join(" · "))),
    h(".progress", rounds, stack([status.state === "failed" ? "faint" : "first", status.round / status.rounds])),
  ];
}

function rolloutOf(rollout) {
  const places = [["switched", "good"], ["pending", "first"], ["away", "faint"], ["refused", "bad"]];
  const total = sum(places.map(([place]) => rollout[place]));
  const source = rollout.run ? `: run ${rollout.run} in ${rollout.precision}, ${size(rollout.size)}` : "";
  const what = rollout.rollback ? `Back to ${releaseName(rollout.release)}` : sentence(releaseName(rollout.release));
  const canary = ({ name, verdict, detail }) => [clipped("p", name), pill(VERDICTS[verdict], verdict), detail];
  return h(
    ".banners",
    h(".title", h("b", what + source), pill(ROLLOUTS[rollout.state], rollout.state), h("span.quiet", rollout.detail)),
    total > 0 && stack(...places.map(([place, shade]) => [shade, rollout[place] / total])),
    total > 0 && h("p.legend", `Boards, as to ${releaseName(rollout.serving)}:`, places.map(([place, shade]) => key(shade, `${whole(rollout[place])} ${place}`))),
    rollout.canaries.length > 0 && list([["Canary", "name"], ["Verdict"], ["Evidence", "quiet"]], rollout.canaries.slice(0, PAGE).map(canary)),
  );
}
