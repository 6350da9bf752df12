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
    Target, WatchError, WatchEvent,
    requests::{OpenWatch, Requests},
};
use crate::{
    Account, Backoff,
    connection::Unanswered,
    explain,
    request::failure,
    tasks::{self, Task},
};

/// There may be thousands of impersonated watches, and some are refused for good.
const LONGEST_IMPERSONATED_PAUSE: Duration = Duration::from_secs(8);
/// An API server that is starting refuses everyone until it has read the roles, so for this long after an outage a
/// refusal is taken for a part of the outage.
const STARTUP: Duration = Duration::from_secs(10);
/// A watch that ends sooner is not opened again without a pause.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

/// Since when a watch has been failing, and its latest error.
type Broken = Arc<Mutex<Option<(Instant, WatchError)>>>;
/// It runs on the shared watch's task, so it must not block.
type Handler = dyn Fn(&WatchEvent) + Send + Sync;

/// Keeps its handler informed until it is dropped. The watch ends with its last subscription.
pub struct Subscription {
    _handler: Arc<Handler>,
    _reflector: Arc<Reflector>,
}

impl Subscription {
    /// `handler` runs on the shared watch's task, so it must not block.
    pub fn of_all(account: &Account, target: Target, handler: impl Fn(&WatchEvent) + Send + Sync + 'static) -> Self {
        Self::new(account, target, None, Arc::new(handler))
    }

    /// With `only`, the handler is told of the object of that name alone.
    pub(super) fn new(account: &Account, target: Target, only: Option<String>, handler: Arc<Handler>) -> Self {
        let reflector = account.connection.watches.share(account, target, |target| Reflector::spawn(account, target));
        // If the task has ended, the process is stopping.
        drop(reflector.subscribe.send(Subscriber { handler: Arc::downgrade(&handler), only, stage: Stage::Waiting }));
        Self { _handler: handler, _reflector: reflector }
    }
}

/// Runs until it is dropped.
pub(crate) struct Reflector {
    subscribe: mpsc::UnboundedSender<Subscriber>,
    pub(super) broken: Broken,
    _task: Task,
}

impl Reflector {
    fn spawn(account: &Account, target: Target) -> Self {
        let (subscribe, new_subscribers) = mpsc::unbounded_channel();
        let broken = Broken::default();
        let is_impersonated = account.impersonated().is_some();
        let state = ReflectorTask {
            requests: Requests { client: account.client(), target: Arc::new(target), is_impersonated },
            new_subscribers,
            subscribers: Vec::new(),
            catch_up: None,
            version: None,
            refused_version: None,
            broken: broken.clone(),
            last_outage: None,
            last_unanswered: None,
            has_warned: false,
            backoff: if is_impersonated { Backoff::up_to(LONGEST_IMPERSONATED_PAUSE) } else { Backoff::default() },
        };
        let task = tasks::spawn("a watch", state.run(account.connection.pool.subscribe()));
        Self { subscribe, broken, _task: task }
    }
}

#[derive(Clone)]
struct Subscriber {
    handler: Weak<Handler>,
    only: Option<String>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Listing,
    /// The subscriber has had a list as of this revision, which the shared watch may not have reached yet.
    Following(u64),
}

impl Subscriber {
    fn notify(&self, event: &WatchEvent) {
        if let WatchEvent::Put(object) | WatchEvent::Deleted(object) = event
            && matches!(self.stage, Stage::Following(listed) if (1..=listed).contains(&object.revision()))
        {
            return;
        }
        if let WatchEvent::Listed(object) | WatchEvent::Put(object) | WatchEvent::Deleted(object) = event
            && self.only.is_some()
            && self.only != object.metadata.name
        {
            return;
        }
        if let Some(handler) = self.handler.upgrade() {
            handler(event);
        }
    }
}

fn notify_all(subscribers: &[Subscriber], event: &WatchEvent) {
    for subscriber in subscribers {
        subscriber.notify(event);
    }
}

/// A list for new subscribers of a running watch. The other subscribers still get their events meanwhile.
struct CatchUp {
    list: BoxFuture<'static, kube::Result<String>>,
    missed: Vec<WatchEvent>,
}

struct ReflectorTask {
    requests: Requests,
    new_subscribers: mpsc::UnboundedReceiver<Subscriber>,
    subscribers: Vec<Subscriber>,
    catch_up: Option<CatchUp>,
    /// Where to resume. Without one, everything is listed again.
    version: Option<String>,
    /// Where the watch was refused after a list that was allowed.
    refused_version: Option<String>,
    broken: Broken,
    last_outage: Option<Instant>,
    /// The connection logs this once for all watches. Failures while the API server then starts are not logged.
    last_unanswered: Option<Instant>,
    has_warned: bool,
    backoff: Backoff,
}

impl ReflectorTask {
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
                    Some(subscriber) = self.new_subscribers.recv() => self.subscribers.push(subscriber),
                };
            }
            Ok(()) => {}
        }
        if began.elapsed() < SHORTEST_WATCH {
            sleep(self.backoff.pause()).await;
        }
    }

    /// Lists if that is needed, then follows one watch request to its end.
    async fn attempt(&mut self) -> kube::Result<()> {
        let stream = match &self.version {
            Some(version) => self.requests.open(version).await?,
            None => self.list_and_open().await?,
        };
        let opened = Instant::now();
        let outcome = self.follow(stream).await;
        if opened.elapsed() >= SHORTEST_WATCH {
            self.backoff.reset();
        }
        outcome
    }

    async fn list_and_open(&mut self) -> kube::Result<OpenWatch> {
        // An account that may list but not watch would otherwise list everything at each attempt.
        if let Some(version) = &self.refused_version
            && let Err(error) = self.requests.open(version).await
            && is_refusal(&error)
        {
            return Err(error);
        }
        self.refused_version = None;
        self.catch_up = None;
        self.update_subscribers();
        let subscribers = &self.subscribers;
        let version = self.requests.list(None, |event| notify_all(subscribers, &event)).await?;
        let stream = self.requests.open(&version).await;
        if stream.as_ref().is_err_and(is_refusal) {
            self.refused_version = Some(version.clone());
        }
        let stream = stream?;
        let revision = version.parse().unwrap_or_default();
        self.version = Some(version);
        if let Some((since, _)) = self.broken.lock().take()
            && std::mem::take(&mut self.has_warned)
        {
            let resource = &self.requests.target.resource.plural;
            tracing::info!(resource, seconds = since.elapsed().as_secs(), "a watch works again");
        }
        for subscriber in &mut self.subscribers {
            subscriber.stage = Stage::Following(0);
            subscriber.notify(&WatchEvent::ListEnded(revision));
        }
        Ok(stream)
    }

    async fn follow(&mut self, OpenWatch { mut events, hung_at }: OpenWatch) -> kube::Result<()> {
        loop {
            if self.catch_up.is_none() {
                self.catch_up = self.start_catch_up();
            }
            tokio::select! {
                next = events.next() => {
                    let Some((version, event)) = next.transpose()? else { return Ok(()) };
                    self.version = version.or(self.version.take());
                    if let Some(event) = event {
                        self.forward(event);
                    }
                    tokio::task::coop::consume_budget().await;
                }
                Some(subscriber) = self.new_subscribers.recv() => {
                    self.subscribers.push(subscriber);
                    self.update_subscribers();
                }
                Some(listed) = OptionFuture::from(self.catch_up.as_mut().map(|catch_up| &mut catch_up.list)) => {
                    let missed = self.catch_up.take().map(|catch_up| catch_up.missed).unwrap_or_default();
                    self.finish_catch_up(listed?.parse().unwrap_or_default(), &missed);
                }
                () = sleep_until(hung_at) => return Err(failure("the connection has gone silent")),
            }
        }
    }

    fn forward(&mut self, event: WatchEvent) {
        for subscriber in self.subscribers.iter().filter(|subscriber| matches!(subscriber.stage, Stage::Following(_))) {
            subscriber.notify(&event);
        }
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.missed.push(event);
        }
    }

    fn update_subscribers(&mut self) {
        while let Ok(subscriber) = self.new_subscribers.try_recv() {
            self.subscribers.push(subscriber);
        }
        self.subscribers.retain(|subscriber| subscriber.handler.strong_count() > 0);
    }

    fn start_catch_up(&mut self) -> Option<CatchUp> {
        let mut waiting = Vec::new();
        for subscriber in self.subscribers.iter_mut().filter(|subscriber| subscriber.stage == Stage::Waiting) {
            subscriber.stage = Stage::Listing;
            waiting.push(subscriber.clone());
        }
        let only = waiting.first()?.only.clone();
        let only = only.filter(|name| waiting.iter().all(|subscriber| subscriber.only.as_ref() == Some(name)));
        let requests = self.requests.clone();
        let list = async move { requests.list(only.as_deref(), |event| notify_all(&waiting, &event)).await };
        Some(CatchUp { list: list.boxed(), missed: Vec::new() })
    }

    fn finish_catch_up(&mut self, revision: u64, missed: &[WatchEvent]) {
        for subscriber in self.subscribers.iter_mut().filter(|subscriber| subscriber.stage == Stage::Listing) {
            subscriber.stage = Stage::Following(revision);
            subscriber.notify(&WatchEvent::ListEnded(revision));
            for event in missed {
                subscriber.notify(event);
            }
        }
    }

    fn fail(&mut self, error: &kube::Error) {
        self.version = None;
        self.catch_up = None;
        if !is_refusal(error) {
            self.last_outage = Some(Instant::now());
        }
        if Unanswered::of(error).is_some() {
            self.last_unanswered = Some(Instant::now());
        }
        let is_past_startup = |time: Option<Instant>| time.is_none_or(|time| time.elapsed() >= STARTUP);
        let refusal = match error {
            kube::Error::Api(status) if is_past_startup(self.last_outage) => Some(status.clone()),
            _ => None,
        };
        let error = WatchError { target: self.requests.target.clone(), cause: explain(error), refusal };
        let earlier = self.broken.lock().clone();
        let is_newly_refused = error.refusal.is_some() && earlier.as_ref().is_none_or(|(_, old)| old.refusal.is_none());
        // The failures of an impersonated watch go to the status of the object that needs the watch.
        let is_logged = !self.requests.is_impersonated && is_past_startup(self.last_unanswered);
        if is_logged && (is_newly_refused || !self.has_warned) {
            self.has_warned = true;
            tracing::warn!(resource = error.target.resource.plural, cause = error.cause, "a watch is broken");
        }
        *self.broken.lock() = Some((earlier.map_or_else(Instant::now, |(since, _)| since), error.clone()));
        self.update_subscribers();
        notify_all(&self.subscribers, &WatchEvent::Failed(error));
    }
}

fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 403..=405))
}
