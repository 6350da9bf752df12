//! What happened during a run, and whether each answer was one that the model allows.

use std::time::{Duration, Instant};

use super::model::{Model, POLICIES, Request};

/// How long after a change, with the API server up, an answer may still go by what was stored before.
const LAG: Duration = Duration::from_secs(3);
/// How long the Service may go on sending connections to a replica that was killed.
const DETECTION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    from: Instant,
    to: Instant,
}

impl Span {
    pub(super) fn since(from: Instant) -> Self {
        Self { from, to: Instant::now() }
    }

    fn overlaps(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Admitted,
    /// By a policy's verdict.
    Denied(String),
    Failed(String),
}

pub(super) struct History {
    start: Instant,
    /// Each with the time during which it was written, in order.
    pub(super) models: Vec<(Span, Model)>,
    /// Whether each policy was Ready, in order.
    pub(super) statuses: Vec<(Span, Vec<bool>)>,
    pub(super) requests: Vec<(Span, Request, Answer)>,
    /// Of the API server, in order.
    pub(super) outages: Vec<Span>,
    pub(super) without_replicas: Vec<Span>,
    pub(super) kills: Vec<Instant>,
    /// The disruptions, for a fault's message.
    pub(super) notes: Vec<(Instant, String)>,
}

#[derive(Debug, Default)]
pub(super) struct Counts {
    pub(super) must_be_denied: usize,
    pub(super) must_be_admitted: usize,
    /// A change was under three seconds old, or the policy was not Ready.
    either_will_do: usize,
    failed_without_api_server_or_replica: usize,
    failed_on_a_killed_replica: usize,
}

impl History {
    pub(super) fn new(model: Model) -> Self {
        let start = Instant::now();
        let (statuses, requests, outages, without_replicas, kills, notes) = Default::default();
        let models = vec![(Span::since(start), model)];
        Self { start, models, statuses, requests, outages, without_replicas, kills, notes }
    }

    pub(super) fn check(&self) -> (Counts, Vec<String>) {
        let (mut counts, mut faults) = (Counts::default(), Vec::new());
        for (span, request, answer) in &self.requests {
            if let Some(fault) = self.fault_of(*span, *request, answer, &mut counts) {
                let (at, note) = self
                    .notes
                    .iter()
                    .rfind(|(at, _)| *at <= span.to)
                    .map_or((self.start, "the start"), |(at, note)| (*at, note));
                let when = format!("at {:.1?}, {:.1?} after {note}", span.to - self.start, span.to - at);
                faults.push(format!("{when}: {request:?} {fault}, but got {answer:?}"));
            }
        }
        (counts, faults)
    }

    fn fault_of(&self, span: Span, request: Request, answer: &Answer, counts: &mut Counts) -> Option<String> {
        if let Answer::Failed(_) = answer {
            if self.outages.iter().chain(&self.without_replicas).any(|down| down.overlaps(span)) {
                counts.failed_without_api_server_or_replica += 1;
            } else if self
                .kills
                .iter()
                .any(|&from| span.overlaps(Span { from: from - DETECTION / 10, to: from + DETECTION }))
            {
                counts.failed_on_a_killed_replica += 1;
            } else {
                return Some("must get a verdict".to_owned());
            }
            return None;
        }
        let models = self.possible_models(span);
        let always_forbids = |policy: usize| {
            models
                .iter()
                .all(|(_, model)| model.forbids(policy, request) && model.specs[policy] == models[0].1.specs[policy])
        };
        if let Some(policy) =
            (0..POLICIES.len()).find(|policy| always_forbids(*policy) && self.was_ready(*policy, span))
        {
            counts.must_be_denied += 1;
            return (*answer == Answer::Admitted).then(|| format!("must be denied by {}", POLICIES[policy].path));
        }
        if models.iter().all(|(_, model)| (0..POLICIES.len()).all(|policy| !model.forbids(policy, request))) {
            counts.must_be_admitted += 1;
            return (*answer != Answer::Admitted).then(|| "must be admitted".to_owned());
        }
        counts.either_will_do += 1;
        None
    }

    /// Those that a replica may still, or already, go by during `span`.
    fn possible_models(&self, span: Span) -> &[(Span, Model)] {
        let mut oldest = span.from - LAG;
        for outage in self.outages.iter().rev() {
            if outage.overlaps(Span { from: oldest, to: span.to }) {
                oldest = oldest.min(outage.from - LAG);
            }
        }
        let first = self.models.partition_point(|(written, _)| written.to <= oldest).saturating_sub(1);
        &self.models[first..self.models.partition_point(|(written, _)| written.from <= span.to)]
    }

    /// Whether the last reading before `span` and the first after it both say so.
    fn was_ready(&self, policy: usize, span: Span) -> bool {
        let before = self.statuses.partition_point(|(read, _)| read.to <= span.from).checked_sub(1);
        let after = self.statuses.partition_point(|(read, _)| read.from < span.to);
        [before, Some(after)]
            .into_iter()
            .all(|at| at.and_then(|at| self.statuses.get(at)).is_some_and(|(_, ready)| ready[policy]))
    }
}
