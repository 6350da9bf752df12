//! Runs one owner's guests to their answers: a turn on a thread, then their lookups, and again until none asks.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Instant, SystemTime},
};

use futures::future::join_all;
use witgate_limits::{Breach, Limit};
use witgate_sandbox::{Answer, Call, CallError, Component, EngineInstance, Query, RenderStep, ReviewStep, Verdict};

use crate::{
    Evaluator, Failure, World,
    engines::Session,
    evaluator::Parts,
    guest::{Guest, Runnable},
    holdings::Holdings,
    lookups::{Ledger, Reader},
    schedule::Work,
};

/// What the guests of one world answer with.
pub(crate) trait Output: Sized + Send + 'static {
    fn of_component(component: &Component, call: &mut Call, arguments: [&str; 2], answers: &[Answer]) -> Step<Self>;
    fn of_engine(instance: &mut EngineInstance, call: &mut Call, program: u32, answers: &[Answer]) -> Step<Self>;
    fn size(&self) -> usize;
}

type Step<T> = Result<State<T>, CallError>;

pub(crate) enum State<T> {
    Runnable,
    Needs(Vec<Query>),
    Done(Result<T, Failure>),
}

impl Output for Verdict {
    fn of_component(
        component: &Component,
        call: &mut Call,
        [input, parameters]: [&str; 2],
        answers: &[Answer],
    ) -> Step<Self> {
        component.review(call, input, parameters, answers).map(State::from)
    }

    fn of_engine(instance: &mut EngineInstance, call: &mut Call, program: u32, answers: &[Answer]) -> Step<Self> {
        instance.review(call, program, answers).map(State::from)
    }

    fn size(&self) -> usize {
        let texts = self.violations.iter().flat_map(|one| [Some(&one.message), one.details.as_ref()]).flatten();
        size_of_val(self.violations.as_slice()) + texts.chain(&self.patch).map(String::len).sum::<usize>()
    }
}

impl Output for Vec<String> {
    fn of_component(
        component: &Component,
        call: &mut Call,
        [input, parameters]: [&str; 2],
        answers: &[Answer],
    ) -> Step<Self> {
        component.render(call, input, parameters, answers).map(State::from)
    }

    fn of_engine(instance: &mut EngineInstance, call: &mut Call, program: u32, answers: &[Answer]) -> Step<Self> {
        instance.render(call, program, answers).map(State::from)
    }

    fn size(&self) -> usize {
        self.iter().map(String::len).sum()
    }
}

impl<T: Output> State<T> {
    /// Of what the guest returned.
    fn size(&self) -> usize {
        let of_query = |Query { api_version, kind, namespace, name, label_selector }: &Query| {
            let texts = [api_version, kind].into_iter().chain(namespace).chain(name).chain(label_selector);
            size_of::<Query>() + texts.map(String::len).sum::<usize>()
        };
        match self {
            Self::Needs(queries) => queries.iter().map(of_query).sum(),
            Self::Done(Ok(output)) => output.size(),
            Self::Done(Err(Failure::Reported(message))) => message.len(),
            Self::Runnable | Self::Done(Err(_)) => 0,
        }
    }
}

impl Parts {
    /// Other work comes a few calls at a time, and its results may be kept for long.
    fn holdings_for(&self, work: Work) -> Option<&Holdings> {
        match work {
            Work::Admission | Work::SlowAdmission => Some(&self.holdings),
            Work::Advisory | Work::SlowAdvisory => Some(&self.advisory_holdings),
            _ => None,
        }
    }
}

impl From<ReviewStep> for State<Verdict> {
    fn from(step: ReviewStep) -> Self {
        match step {
            ReviewStep::Done(verdict) => Self::Done(Ok(verdict)),
            ReviewStep::Needs(queries) => Self::Needs(queries),
        }
    }
}

impl From<RenderStep> for State<Vec<String>> {
    fn from(step: RenderStep) -> Self {
        match step {
            RenderStep::Done(objects) => Self::Done(Ok(objects)),
            RenderStep::Needs(queries) => Self::Needs(queries),
        }
    }
}

/// What the guests of one run share.
pub(crate) struct Occasion<'a> {
    pub(crate) now: SystemTime,
    pub(crate) seed: u64,
    /// The namespace of the request or the subject.
    pub(crate) home: Option<&'a str>,
    pub(crate) world: &'a dyn World,
}

/// One guest to run on one input.
pub(crate) struct Task {
    pub(crate) guest: Arc<Guest>,
    pub(crate) input: Arc<str>,
    pub(crate) work: Work,
    pub(crate) deadline: Instant,
}

pub(crate) struct Outcome<T> {
    pub(crate) result: Result<T, Failure>,
    pub(crate) log: String,
    pub(crate) ledger: Ledger,
}

struct Job<T> {
    guest: Arc<Guest>,
    input: Arc<str>,
    /// Whose turns it waits for.
    work: Work,
    deadline: Instant,
    call: Call,
    ledger: Ledger,
    state: State<T>,
}

impl Evaluator {
    /// One outcome for each task, in order. The guests have one owner. Those that can deny finish before the others start.
    pub(crate) async fn run<T: Output>(&self, tasks: Vec<Task>, occasion: &Occasion<'_>) -> Vec<Outcome<T>> {
        let Some(owner) = tasks.first().map(|task| task.guest.principal.owner.clone()) else { return Vec::new() };
        let count = tasks.len();
        // It is never entered, and only times the run.
        let _span = tracing::debug_span!("guests", ?owner, count);
        let job = |Task { guest, input, work, deadline }| {
            let (call, work) = (Call::new(deadline, occasion.now, occasion.seed), work.of(&guest));
            Job { guest, input, work, deadline, call, ledger: Ledger::default(), state: State::Runnable }
        };
        let mut jobs: Vec<Job<T>> = tasks.into_iter().map(job).collect();
        let urgency = |job: &Job<T>| job.is_runnable().then_some((job.work, Reverse(job.deadline)));
        while let Some((work, Reverse(deadline))) = jobs.iter().filter_map(urgency).min() {
            let turn = match self.0.scheduler.turn_before(deadline, work, &owner, occasion.home).await {
                Ok(turn) => turn,
                Err(failure) => {
                    for job in jobs.iter_mut().filter(|job| job.is_runnable() && job.work == work) {
                        job.state = State::Done(Err(failure.clone()));
                    }
                    continue;
                }
            };
            let parts = self.0.clone();
            jobs = match turn.run(move || step_all(&parts, work, jobs, deadline)).await {
                Ok(jobs) => jobs,
                Err(failure) => return (0..count).map(|_| Outcome::failed(failure.clone())).collect(),
            };
            let asking = jobs.iter_mut().filter(|job| matches!(job.state, State::Needs(_)));
            join_all(asking.map(|job| self.fetch(job, occasion)).collect::<Vec<_>>()).await;
        }
        jobs.into_iter().map(|job| job.finish(|| self.limits().breach(Limit::RequestTime).into())).collect()
    }

    async fn fetch<T>(&self, job: &mut Job<T>, occasion: &Occasion<'_>) {
        let State::Needs(queries) = std::mem::replace(&mut job.state, State::Runnable) else { return };
        let (limits, holdings) = (self.limits(), self.0.holdings_for(job.work));
        let gate = self.0.scheduler.lookup_gate(job.work, &job.guest.principal.owner);
        let reader = Reader { guest: &job.guest, home: occasion.home, world: occasion.world, limits, holdings, gate };
        // Lookups leave some of the time to the guests that have theirs and wait for the next turn.
        let start = Instant::now();
        let deadline = start + job.deadline.saturating_duration_since(start).mul_f32(0.9);
        let fetched = tokio::time::timeout_at(deadline.into(), reader.answer(queries, &mut job.ledger)).await;
        if let Err(failure) = fetched.unwrap_or_else(|_| Err(self.limits().breach(Limit::RequestTime).into())) {
            job.state = State::Done(Err(failure));
        }
    }
}

/// Runs the jobs of one kind of work, each until it answers or asks.
fn step_all<T: Output>(parts: &Parts, work: Work, mut jobs: Vec<Job<T>>, deadline: Instant) -> Vec<Job<T>> {
    let Some(first) = jobs.first().map(|job| job.guest.clone()) else { return jobs };
    let limits = parts.sandbox.limits();
    let mut session = parts.engines.session(&first.principal.owner, deadline);
    if work.is_slow() {
        session.keep_apart();
    }
    let mut runnable: Vec<_> = jobs.iter_mut().filter(|job| job.is_runnable() && job.work == work).collect();
    runnable.sort_by_cached_key(|job| (Reverse(job.deadline), job.guest.is_slow(), Arc::as_ptr(&job.input).addr()));
    let count = runnable.len();
    for (position, job) in runnable.into_iter().enumerate() {
        // Another request may have found it slow while this one waited.
        job.work = work.of(&job.guest);
        if job.work != work {
            continue;
        }
        let now = Instant::now();
        if now >= job.deadline {
            job.state = State::Done(Err(limits.breach(Limit::RequestTime).into()));
            continue;
        }
        // While others wait, a guest gets half of the time that is left, so none can use up theirs.
        job.call.set_deadline(if position + 1 < count { now + (job.deadline - now) / 2 } else { job.deadline });
        job.state = job.step(&mut session).unwrap_or_else(|failure| State::Done(Err(failure)));
        if let Some(holdings) = parts.holdings_for(work)
            && let Err(failure) = holdings.add(&first.principal.owner, &mut job.ledger.hold, job.state.size())
        {
            job.state = State::Done(Err(failure));
        }
        let took_long = job.call.cpu_time() > limits.call_time / 10;
        match &job.state {
            // Running out of the request's time soon says nothing of the guest.
            State::Done(Err(Failure::Breach(Breach { limit: Limit::RequestTime, .. }))) | State::Needs(_)
                if !took_long => {}
            // These cost a warm engine instance.
            State::Done(Err(Failure::Breach(_) | Failure::Trap(_))) => job.guest.set_slow(true),
            _ => job.guest.set_slow(took_long),
        }
    }
    jobs
}

impl<T: Output> Job<T> {
    fn is_runnable(&self) -> bool {
        matches!(self.state, State::Runnable)
    }

    fn step(&mut self, session: &mut Session) -> Result<State<T>, Failure> {
        let Self { guest, input, call, ledger: Ledger { answers, .. }, .. } = self;
        match &guest.code {
            Runnable::Component(component) => {
                Ok(T::of_component(component, call, [input, &guest.parameters], answers)?)
            }
            Runnable::Inline(checked) => {
                session.run(guest, checked, input, call, |instance, call, id| T::of_engine(instance, call, id, answers))
            }
            Runnable::Missing(cause) => Err(Failure::NotLoaded(cause.clone())),
        }
    }

    fn finish(self, unfinished: impl FnOnce() -> Failure) -> Outcome<T> {
        let result = if let State::Done(result) = self.state { result } else { Err(unfinished()) };
        if let Some(meter) = &self.guest.meter {
            meter.count(self.call.cpu_time(), result.is_err());
        }
        Outcome { result, log: self.call.log().to_owned(), ledger: self.ledger }
    }
}

impl<T> Outcome<T> {
    pub(crate) fn failed(failure: Failure) -> Self {
        Self { result: Err(failure), log: String::new(), ledger: Ledger::default() }
    }
}
