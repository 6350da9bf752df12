//! Runs one owner's guests to their answers: a turn on a thread, then their lookups, and again until none asks.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Instant, SystemTime},
};

use futures::future::join_all;
use siphasher::sip::SipHasher13;
use witgate_limits::{Breach, Limit};
use witgate_sandbox::{Answer, Call, CallError, Claim, Component, EngineInstance, KeptAnswer, Query, Step, Verdict};
use witgate_semantics::request::UserInfo;

use crate::{
    Evaluator, Failure, World, engines::Session, guest::Guest, input::Input, lookups::LookupRecord, schedule::Work,
};

type CallComponent<T> = fn(&Component, &mut Call, &str, &str, &[Answer]) -> Result<Step<T>, CallError>;
pub(crate) type CallEngine<T> =
    fn(&mut EngineInstance, &mut Call, u32, &[Answer], &[KeptAnswer]) -> Result<Step<T>, CallError>;

/// What a policy or a template answers with, and the functions that ask for it.
pub(crate) trait Output: Sized + Send + 'static {
    const CALL_COMPONENT: CallComponent<Self>;
    const CALL_ENGINE: CallEngine<Self>;

    fn size(&self) -> usize;

    fn has_violations(&self) -> bool {
        false
    }
}

impl Output for Verdict {
    const CALL_COMPONENT: CallComponent<Self> = Component::review;
    const CALL_ENGINE: CallEngine<Self> = EngineInstance::review;

    fn size(&self) -> usize {
        let texts = self.violations.iter().flat_map(|one| [Some(&one.message), one.details.as_ref()]).flatten();
        size_of_val(self.violations.as_slice()) + texts.chain(&self.patch).map(String::len).sum::<usize>()
    }

    fn has_violations(&self) -> bool {
        !self.violations.is_empty()
    }
}

/// A mutator's JSON Patch, if it has one. Its violations are left to validation, which sees the final object.
pub(crate) struct PatchJson {
    pub(crate) patch: Option<String>,
    /// Whether it objects and has no patch. With a fresher answer it might have had one.
    only_objects: bool,
}

impl PatchJson {
    fn of(step: Step<Verdict>) -> Step<Self> {
        match step {
            Step::Done(Verdict { violations, patch }) => {
                Step::Done(Self { only_objects: patch.is_none() && !violations.is_empty(), patch })
            }
            Step::Needs(queries) => Step::Needs(queries),
        }
    }
}

impl Output for PatchJson {
    const CALL_COMPONENT: CallComponent<Self> = |component, call, request, parameters, answers| {
        component.review(call, request, parameters, answers).map(Self::of)
    };
    const CALL_ENGINE: CallEngine<Self> =
        |engine, call, program, answers, kept| engine.mutate(call, program, answers, kept).map(Self::of);

    fn size(&self) -> usize {
        self.patch.as_ref().map_or(0, String::len)
    }

    fn has_violations(&self) -> bool {
        self.only_objects
    }
}

impl Output for Vec<String> {
    const CALL_COMPONENT: CallComponent<Self> = Component::render;
    const CALL_ENGINE: CallEngine<Self> = EngineInstance::render;

    fn size(&self) -> usize {
        self.iter().map(String::len).sum()
    }
}

impl Output for Vec<Claim> {
    const CALL_COMPONENT: CallComponent<Self> =
        |component, call, object, parameters, _| component.claims(call, object, parameters).map(Step::Done);
    const CALL_ENGINE: CallEngine<Self> = |engine, call, program, _, _| engine.claims(call, program).map(Step::Done);

    fn size(&self) -> usize {
        let texts = self.iter().flat_map(|Claim { key, parent, shared_by, noun }| {
            [key].into_iter().chain(parent).chain(shared_by).chain(noun)
        });
        size_of_val(self.as_slice()) + texts.map(String::len).sum::<usize>()
    }
}

/// What the guests of one run share.
#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub(crate) now: SystemTime,
    pub(crate) seed: u64,
    /// The namespace of the request or the subject.
    pub(crate) home: Option<&'a str>,
    /// Who makes the request, if there is one.
    pub(crate) requester: Option<&'a UserInfo>,
    pub(crate) world: &'a dyn World,
}

/// One guest to run on one input.
pub(crate) struct Job<T> {
    guest: Arc<Guest>,
    pub(crate) input: Input,
    /// The kind of turn that it waits for.
    pub(crate) work: Work,
    pub(crate) deadline: Instant,
    call: Call,
    record: LookupRecord,
    state: State<T>,
    /// Whether a user waits for its verdict, who may just have created what the guest finds absent.
    pub(crate) confirms_absence: bool,
}

enum State<T> {
    Runnable,
    Needs(Vec<Query>),
    Done(Result<T, Failure>),
}

pub(crate) struct FinishedJob<T> {
    pub(crate) result: Result<T, Failure>,
    pub(crate) log: String,
    pub(crate) record: LookupRecord,
}

impl CallContext<'_> {
    pub(crate) fn job<T>(&self, guest: &Arc<Guest>, input: Arc<str>, work: Work, deadline: Instant) -> Job<T> {
        Job::new(guest, Input { json: input, changes: None }, work, deadline, (self.now, self.seed))
    }
}

impl Evaluator {
    /// Finishes the jobs, and keeps their order. The guests have one owner. Those that can deny finish before the
    /// others start.
    pub(crate) async fn run<T: Output>(&self, mut jobs: Vec<Job<T>>, context: CallContext<'_>) -> Vec<FinishedJob<T>> {
        let Some(owner) = jobs.first().map(|job| job.guest.principal.owner.clone()) else { return Vec::new() };
        let count = jobs.len();
        // It is never entered, and only times the run.
        let _span = tracing::debug_span!("guests", ?owner, count);
        let urgency = |job: &Job<T>| job.is_runnable().then_some((job.work, Reverse(job.deadline)));
        while let Some((work, Reverse(deadline))) = jobs.iter().filter_map(urgency).min() {
            let turn = match self.0.scheduler.turn_before(deadline, work, &owner, context.home).await {
                Ok(turn) => turn,
                Err(failure) => {
                    for job in jobs.iter_mut().filter(|job| job.is_runnable() && job.work == work) {
                        job.fail(failure.clone());
                    }
                    continue;
                }
            };
            let evaluator = self.clone();
            jobs = match turn.run(move || evaluator.step_all(work, jobs, deadline)).await {
                Ok(jobs) => jobs,
                Err(failure) => return (0..count).map(|_| FinishedJob::failed(failure.clone())).collect(),
            };
            let asking = jobs.iter_mut().filter(|job| job.needs_lookups());
            join_all(asking.map(|job| self.fetch(job, context)).collect::<Vec<_>>()).await;
        }
        jobs.into_iter().map(|job| self.finish(job)).collect()
    }

    pub(crate) async fn fetch<T: Output>(&self, job: &mut Job<T>, context: CallContext<'_>) {
        // Lookups leave some of the time to the guests that have their answers and wait for the next turn.
        let start = Instant::now();
        let deadline = start + job.deadline.saturating_duration_since(start).mul_f32(0.9);
        let answering = async {
            if let State::Needs(queries) = &mut job.state {
                self.answer(std::mem::take(queries), &mut job.record, &job.guest, &job.input, job.work, context)
                    .await?;
            } else if !Box::pin(self.confirm(&mut job.record, &job.guest, job.work, context.world)).await? {
                return Ok(());
            }
            job.state = State::Runnable;
            Ok(())
        };
        let answered = tokio::time::timeout_at(deadline.into(), answering).await;
        if let Err(failure) = answered.unwrap_or_else(|_| Err(self.out_of_time())) {
            job.fail(failure);
        }
    }

    /// Runs the jobs of one kind of work, each until it answers or asks.
    fn step_all<T: Output>(&self, work: Work, mut jobs: Vec<Job<T>>, deadline: Instant) -> Vec<Job<T>> {
        let Some(first) = jobs.first().map(|job| job.guest.clone()) else { return jobs };
        let owner = &first.principal.owner;
        let mut session = self.0.engines.session(owner, deadline, work.is_slow());
        let mut runnable: Vec<_> = jobs.iter_mut().filter(|job| job.is_runnable() && job.work == work).collect();
        runnable.sort_by_cached_key(|job| {
            (Reverse(job.deadline), job.guest.is_slow(), Arc::as_ptr(&job.input.json).addr())
        });
        let count = runnable.len();
        for (position, job) in runnable.into_iter().enumerate() {
            // Another request may have found the guest slow while this request waited.
            job.work = work.of(&job.guest);
            if job.work != work {
                continue;
            }
            self.step(job, &mut session, position + 1 < count);
        }
        jobs
    }

    /// Runs a job until it answers or asks, in a turn for its kind of work.
    pub(crate) fn step<T: Output>(&self, job: &mut Job<T>, session: &mut Session, others_wait: bool) {
        let now = Instant::now();
        if now >= job.deadline {
            job.fail(self.out_of_time());
            return;
        }
        // While others wait, a guest gets half of the time that is left, so none can use up theirs.
        job.call.set_deadline(if others_wait { now + (job.deadline - now) / 2 } else { job.deadline });
        job.state = match job.step(session) {
            Ok(Step::Needs(queries)) => State::Needs(queries),
            Ok(Step::Done(output)) => State::Done(Ok(output)),
            Err(failure) => State::Done(Err(failure)),
        };
        if let Err(failure) =
            self.reserve(job.work, &job.guest.principal.owner, &mut job.record.reservation, job.state.size())
        {
            job.fail(failure);
        }
        let took_long = self.is_slow(job.call.cpu_time());
        match &job.state {
            // Running out of the request's time soon says nothing of the guest.
            State::Done(Err(Failure::Breach(Breach { limit: Limit::RequestTime, .. }))) | State::Needs(_)
                if !took_long => {}
            // These cost a warm engine instance.
            State::Done(Err(Failure::Breach(_) | Failure::Trap(_))) => job.guest.set_slow(true),
            _ => job.guest.set_slow(took_long),
        }
    }

    pub(crate) fn finish<T>(&self, job: Job<T>) -> FinishedJob<T> {
        let result = if let State::Done(result) = job.state { result } else { Err(self.out_of_time()) };
        if let Some(meter) = &job.guest.meter {
            self.count_call(meter, job.call.cpu_time(), result.is_err());
        }
        FinishedJob { result, log: job.call.log().to_owned(), record: job.record }
    }

    pub(crate) fn out_of_time(&self) -> Failure {
        self.limits().breach(Limit::RequestTime).into()
    }
}

impl<T> Job<T> {
    pub(crate) fn new(
        guest: &Arc<Guest>,
        input: Input,
        work: Work,
        deadline: Instant,
        (now, seed): (SystemTime, u64),
    ) -> Self {
        Self {
            guest: guest.clone(),
            input,
            work: work.of(guest),
            deadline,
            call: Call::new(deadline, now, seed),
            record: LookupRecord::default(),
            state: State::Runnable,
            confirms_absence: false,
        }
    }
}

impl<T: Output> Job<T> {
    pub(crate) fn is_runnable(&self) -> bool {
        matches!(self.state, State::Runnable)
    }

    pub(crate) fn needs_lookups(&self) -> bool {
        matches!(self.state, State::Needs(_)) || self.needs_confirming()
    }

    fn needs_confirming(&self) -> bool {
        let objects = match &self.state {
            State::Done(Ok(output)) => output.has_violations(),
            State::Done(Err(failure)) => matches!(failure, Failure::Reported(_) | Failure::Trap(_)),
            State::Runnable | State::Needs(_) => false,
        };
        objects && self.confirms_absence && self.record.may_lack_objects()
    }

    pub(crate) fn fail(&mut self, failure: Failure) {
        self.state = State::Done(Err(failure));
    }

    fn step(&mut self, session: &mut Session) -> Result<Step<T>, Failure> {
        let Self { guest, input, call, record: LookupRecord { answers, .. }, .. } = self;
        match (&guest.checked, &guest.module) {
            (Some(checked), _) => session.run(guest, checked, input, answers, call, T::CALL_ENGINE),
            (None, Some(module)) => {
                let answers: Vec<_> = answers.iter().map(crate::Answer::borrowed).collect();
                Ok(T::CALL_COMPONENT(module, call, &input.json, &guest.parameters, &answers)?)
            }
            (None, None) => Err(Failure::NotLoaded(guest.missing_cause.clone())),
        }
    }
}

impl<T: Output> State<T> {
    /// The size of what the guest returned.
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

impl<T> FinishedJob<T> {
    pub(crate) fn failed(failure: Failure) -> Self {
        Self { result: Err(failure), log: String::new(), record: LookupRecord::default() }
    }
}

/// No UTF-8 holds this byte.
const END_OF_TEXT: u8 = 0xff;

pub(crate) fn seed_of_request(uid: &str) -> u64 {
    SipHasher13::new_with_keys(0, 0).hash(&[uid.as_bytes(), &[END_OF_TEXT]].concat())
}

/// What a template draws ends up in stored objects, so a seed must never change. The standard library promises that
/// neither of its hasher nor of the bytes that a type feeds to one.
pub(crate) fn seed_of_subject(namespace: Option<&str>, name: Option<&str>) -> u64 {
    let mut bytes = Vec::new();
    for text in [namespace, name] {
        bytes.extend(u64::from(text.is_some()).to_le_bytes());
        bytes.extend(text.iter().flat_map(|text| text.bytes().chain([END_OF_TEXT])));
    }
    SipHasher13::new_with_keys(0, 0).hash(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_are_those_of_the_first_version() {
        assert_eq!(seed_of_subject(Some("team-a"), Some("web")), 0xf47e_6403_3cd7_82c4);
        assert_eq!(seed_of_subject(None, Some("platform")), 0xf2a3_4a84_11fe_3287);
        assert_eq!(seed_of_request("705ab4f5-6393-11e8-b7cc-42010a800002"), 0x6e98_c370_f684_4aad);
    }
}
