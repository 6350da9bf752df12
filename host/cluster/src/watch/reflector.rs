//! The task behind one shared watch: it lists, follows, tells the subscribers, and tries again.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
};
use kube::Client;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    BrokenWatch, Event, Subscriber, Target, WatchError,
    requests::{Requests, Stream, failure},
};
use crate::{
    Account, Backoff,
    connection::Unanswered,
    explain,
    tasks::{self, Task},
};

/// In seconds. The connection's own watches are few and enforcement rests on them, so they are renewed more often.
const OWN_LIFETIME: u32 = 30;
const IMPERSONATED_LIFETIME: u32 = 290;
/// There may be thousands of impersonated watches, and some are refused for good.
const LONGEST_IMPERSONATED_PAUSE: Duration = Duration::from_secs(8);
/// An API server that is starting refuses everyone until it has read the roles, so for this long after an outage a
/// refusal is taken for a part of the outage.
const STARTUP: Duration = Duration::from_secs(10);
/// A watch that ends sooner is not opened again without a pause.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

type Breakage = Arc<Mutex<Option<(Instant, WatchError)>>>;

/// Runs until it is dropped.
pub(super) struct Reflector {
    impersonated: Option<Arc<str>>,
    joining: mpsc::UnboundedSender<Member>,
    breakage: Breakage,
    _task: Task,
}

impl Reflector {
    pub(super) fn spawn(account: &Account, target: Target) -> Self {
        let ((joining, joiners), breakage) = (mpsc::unbounded_channel(), Breakage::default());
        let impersonated = account.impersonated().cloned();
        let (lifetime, backoff) = match impersonated {
            None => (OWN_LIFETIME, Backoff::default()),
            Some(_) => (IMPERSONATED_LIFETIME, Backoff::up_to(LONGEST_IMPERSONATED_PAUSE)),
        };
        let follower = Follower {
            requests: Requests { client: account.client(), target: Arc::new(target), lifetime },
            is_logged: impersonated.is_none(),
            joiners,
            members: Vec::new(),
            catch_up: None,
            version: None,
            refused_version: None,
            breakage: breakage.clone(),
            last_outage: None,
            last_unanswered: None,
            has_warned: false,
            backoff,
        };
        let task = tasks::spawn("a watch", follower.run(account.connection.pool.subscribe()));
        Self { impersonated, joining, breakage, _task: task }
    }

    pub(super) fn join(&self, subscriber: Weak<Subscriber>, only: Option<String>) {
        // If the task has ended, the process is stopping.
        drop(self.joining.send(Member { subscriber, only, stage: Stage::Waiting }));
    }

    pub(super) fn broken(&self) -> Option<BrokenWatch> {
        let (since, error) = self.breakage.lock().clone()?;
        Some(BrokenWatch { impersonated: self.impersonated.clone(), error, broken_for: since.elapsed() })
    }
}

#[derive(Clone)]
struct Member {
    subscriber: Weak<Subscriber>,
    only: Option<String>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Listing,
    /// It has had a list as of this revision, which the shared watch may not have reached yet.
    Following(u64),
}

impl Member {
    fn tell(&self, event: &Event) {
        let is_meant = match (event, self.stage) {
            (Event::Put(object) | Event::Deleted(object), Stage::Following(listed))
                if (1..=listed).contains(&object.revision()) =>
            {
                false
            }
            (Event::Listed(object) | Event::Put(object) | Event::Deleted(object), _) => {
                self.only.is_none() || self.only == object.metadata.name
            }
            _ => true,
        };
        if is_meant && let Some(subscriber) = self.subscriber.upgrade() {
            subscriber(event);
        }
    }
}

/// A list for those who have joined a running watch. The others go on getting their events meanwhile.
struct CatchUp {
    list: BoxFuture<'static, kube::Result<String>>,
    missed: Vec<Event>,
}

struct Follower {
    requests: Requests,
    /// The failures of an impersonated watch are for the status of whatever needs it.
    is_logged: bool,
    joiners: mpsc::UnboundedReceiver<Member>,
    members: Vec<Member>,
    catch_up: Option<CatchUp>,
    /// Where to resume. Without one, everything is listed afresh.
    version: Option<String>,
    /// Where the watch was refused after a list that was allowed.
    refused_version: Option<String>,
    breakage: Breakage,
    last_outage: Option<Instant>,
    /// The connection logs that for all watches, and what follows while the API server starts is no news either.
    last_unanswered: Option<Instant>,
    has_warned: bool,
    backoff: Backoff,
}

impl Follower {
    async fn run(mut self, mut pool: watch::Receiver<Client>) {
        loop {
            tokio::select! {
                // First, so that a request that fails because its connection was replaced is no failure of the watch.
                biased;
                Ok(()) = pool.changed() => self.backoff.reset(),
                // Boxed, since a cluster may have thousands of these tasks.
                () = Box::pin(self.attempt_and_pause()) => {}
            }
        }
    }

    async fn attempt_and_pause(&mut self) {
        let began = Instant::now();
        match self.attempt().await {
            // The API server's history has moved on, as it does with each restart.
            Err(kube::Error::Api(status)) if status.code == 410 => self.version = None,
            Err(error) => {
                self.fail(&error);
                return tokio::select! {
                    () = sleep(self.backoff.pause()) => {}
                    Some(member) = self.joiners.recv() => self.members.push(member),
                };
            }
            Ok(()) => {}
        }
        if began.elapsed() < SHORTEST_WATCH {
            sleep(self.backoff.pause()).await;
        }
    }

    /// Ends with one watch request.
    async fn attempt(&mut self) -> kube::Result<()> {
        let stream = match &self.version {
            Some(version) => self.requests.open(version).await?,
            None => self.list_afresh().await?,
        };
        let opened = Instant::now();
        let outcome = self.follow(stream).await;
        if opened.elapsed() >= SHORTEST_WATCH {
            self.backoff.reset();
        }
        outcome
    }

    async fn list_afresh(&mut self) -> kube::Result<Stream> {
        // An account that may list but not watch would otherwise list everything at each attempt.
        if let Some(version) = &self.refused_version
            && let Err(error) = self.requests.open(version).await
            && is_refusal(&error)
        {
            return Err(error);
        }
        (self.refused_version, self.catch_up) = (None, None);
        self.take_in_joiners();
        let members = &self.members;
        let version = self.requests.list(None, |event| members.iter().for_each(|member| member.tell(&event))).await?;
        let stream = self.requests.open(&version).await;
        let stream = stream.inspect_err(|error| self.refused_version = is_refusal(error).then(|| version.clone()))?;
        self.version = Some(version);
        if let Some((since, _)) = self.breakage.lock().take().filter(|_| std::mem::take(&mut self.has_warned)) {
            let (resource, seconds) = (&self.requests.target.resource.plural, since.elapsed().as_secs());
            tracing::info!(resource, seconds, "a watch works again");
        }
        for member in &mut self.members {
            member.stage = Stage::Following(0);
            member.tell(&Event::ListEnded);
        }
        Ok(stream)
    }

    async fn follow(&mut self, Stream { mut events, hung_at }: Stream) -> kube::Result<()> {
        loop {
            if self.catch_up.is_none() {
                self.catch_up = self.start_catch_up();
            }
            tokio::select! {
                next = events.next() => {
                    let Some((version, event)) = next.transpose()? else { return Ok(()) };
                    self.version = version.or(self.version.take());
                    if let Some(event) = event {
                        self.pass_on(event);
                    }
                    tokio::task::coop::consume_budget().await;
                }
                Some(member) = self.joiners.recv() => {
                    self.members.push(member);
                    self.take_in_joiners();
                }
                Some(listed) = OptionFuture::from(self.catch_up.as_mut().map(|catch_up| &mut catch_up.list)) => {
                    let missed = self.catch_up.take().map(|catch_up| catch_up.missed).unwrap_or_default();
                    self.finish_catch_up(listed?.parse().unwrap_or_default(), &missed);
                }
                () = sleep_until(hung_at) => return Err(failure("the connection has gone silent")),
            }
        }
    }

    fn pass_on(&mut self, event: Event) {
        for member in self.members.iter().filter(|member| matches!(member.stage, Stage::Following(_))) {
            member.tell(&event);
        }
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.missed.push(event);
        }
    }

    fn take_in_joiners(&mut self) {
        self.members.extend(std::iter::from_fn(|| self.joiners.try_recv().ok()));
        self.members.retain(|member| member.subscriber.strong_count() > 0);
    }

    fn start_catch_up(&mut self) -> Option<CatchUp> {
        let mut waiting = Vec::new();
        for member in self.members.iter_mut().filter(|member| member.stage == Stage::Waiting) {
            member.stage = Stage::Listing;
            waiting.push(member.clone());
        }
        let only = waiting
            .first()?
            .only
            .clone()
            .filter(|name| waiting.iter().all(|member| member.only.as_ref() == Some(name)));
        let requests = self.requests.clone();
        let list = async move {
            requests.list(only.as_deref(), |event| waiting.iter().for_each(|member| member.tell(&event))).await
        };
        Some(CatchUp { list: list.boxed(), missed: Vec::new() })
    }

    fn finish_catch_up(&mut self, revision: u64, missed: &[Event]) {
        for member in self.members.iter_mut().filter(|member| member.stage == Stage::Listing) {
            member.stage = Stage::Following(revision);
            member.tell(&Event::ListEnded);
            missed.iter().for_each(|event| member.tell(event));
        }
    }

    fn fail(&mut self, error: &kube::Error) {
        (self.version, self.catch_up) = (None, None);
        if !is_refusal(error) {
            self.last_outage = Some(Instant::now());
        }
        if Unanswered::of(error).is_some() {
            self.last_unanswered = Some(Instant::now());
        }
        let refusal = match error {
            kube::Error::Api(status) if self.last_outage.is_none_or(|at| at.elapsed() >= STARTUP) => {
                Some(status.clone())
            }
            _ => None,
        };
        let error = WatchError { target: self.requests.target.clone(), cause: explain(error), refusal };
        let earlier = self.breakage.lock().clone();
        let is_newly_refused = error.refusal.is_some() && earlier.as_ref().is_none_or(|(_, old)| old.refusal.is_none());
        let is_reachable = self.last_unanswered.is_none_or(|at| at.elapsed() >= STARTUP);
        if self.is_logged && is_reachable && (is_newly_refused || !self.has_warned) {
            self.has_warned = true;
            tracing::warn!(resource = error.target.resource.plural, cause = error.cause, "a watch is broken");
        }
        *self.breakage.lock() = Some((earlier.map_or_else(Instant::now, |(since, _)| since), error.clone()));
        self.take_in_joiners();
        let event = Event::Failed(error);
        self.members.iter().for_each(|member| member.tell(&event));
    }
}

fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 403..=405))
}
