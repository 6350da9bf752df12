//! Bounds the open connections, and chooses which one makes room for a new one.
//!
//! A connection *waits* whenever it is the client's turn: to finish a handshake, to send a request or its body, or to
//! read an answer. Only a waiting connection is closed, and only when there is no room.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

/// Bounds the memory of connections where descriptors are plenty.
const MOST_CONNECTIONS: u64 = 16_384;
/// A client has at least this long for its turn, so a burst of real requests queues and loses none.
const GRACE: Duration = Duration::from_millis(500);
/// Between two searches for a connection to close.
const SEARCH_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Connections {
    limit: usize,
    room: Arc<Semaphore>,
    /// No group is empty.
    waiting: Mutex<HashMap<Group, BTreeMap<Since, Arc<Notify>>>>,
    is_crowded: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Group {
    client: IpAddr,
    was_answered: bool,
}

/// When a connection began to wait. Its address tells it from others of the same instant.
type Since = (Instant, usize);

/// One connection's share of the room.
pub(crate) struct Connection {
    all: Arc<Connections>,
    client: IpAddr,
    /// Its entry among the waiting connections.
    entry: Mutex<Option<(Group, Since)>>,
    was_answered: AtomicBool,
    close: Arc<Notify>,
    _room: OwnedSemaphorePermit,
}

impl Connections {
    /// Leaves half of the process's descriptors for its files and its own connections.
    pub(crate) fn within_descriptors() -> Arc<Self> {
        // The soft limit is often 1,024, far below what the process may take.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::new((descriptors / 2).clamp(1, MOST_CONNECTIONS) as usize)
    }

    fn new(limit: usize) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(limit));
        Arc::new(Self { limit, room, waiting: Mutex::default(), is_crowded: AtomicBool::new(false) })
    }

    /// Completes once there is room for one more connection.
    pub(crate) async fn admit(self: &Arc<Self>, client: IpAddr) -> Arc<Connection> {
        let mut room = self.room.clone().try_acquire_owned().ok();
        let _room = loop {
            if let Some(room) = room {
                break room;
            }
            self.close_one();
            room = timeout(SEARCH_PAUSE, self.room.clone().acquire_owned()).await.ok().and_then(Result::ok);
        };
        self.is_crowded.store(false, Ordering::Relaxed);
        let (entry, was_answered, close) = Default::default();
        let connection = Connection { all: self.clone(), client, entry, was_answered, close, _room };
        connection.wait();
        Arc::new(connection)
    }

    /// Closes the longest waiting connection of the client that has the most. Connections that were never answered go
    /// first, so the API server keeps its idle ones. They keep a quarter of the room, since every client starts as one.
    pub(crate) fn close_one(&self) {
        let mut waiting = self.waiting.lock();
        let count = |was_answered: bool| -> usize {
            waiting.iter().filter(|(group, _)| group.was_answered == was_answered).map(|(_, all)| all.len()).sum()
        };
        let unanswered = count(false);
        let was_answered = unanswered <= self.limit / 4 && count(true) > 0;
        let candidates = waiting.iter().filter(|(group, _)| group.was_answered == was_answered);
        let oldest = candidates.filter_map(|(group, all)| Some((*group, *all.first_key_value()?.0, all.len())));
        match oldest.max_by_key(|(_, since, count)| (*count, Reverse(*since))) {
            Some((group, since, _)) if since.0.elapsed() >= GRACE => {
                tracing::debug!(client = %group.client, "closing a waiting connection to make room");
                if let Some(close) = remove(&mut waiting, (group, since)) {
                    close.notify_one();
                }
            }
            _ => self.is_crowded.store(was_answered || unanswered == 0, Ordering::Relaxed),
        }
    }
}

fn remove(
    waiting: &mut HashMap<Group, BTreeMap<Since, Arc<Notify>>>,
    (group, since): (Group, Since),
) -> Option<Arc<Notify>> {
    let all = waiting.get_mut(&group)?;
    let close = all.remove(&since);
    if all.is_empty() {
        waiting.remove(&group);
    }
    close
}

impl Connection {
    /// Completes when the connection must make room.
    pub(crate) async fn closed(&self) {
        self.close.notified().await;
    }

    /// Starts a new turn of the client's.
    pub(crate) fn wait(&self) {
        self.work();
        let group = Group { client: self.client, was_answered: self.was_answered.load(Ordering::Relaxed) };
        let since = (Instant::now(), Arc::as_ptr(&self.close).addr());
        self.all.waiting.lock().entry(group).or_default().insert(since, self.close.clone());
        *self.entry.lock() = Some((group, since));
    }

    /// Starts the server's turn, in which the connection stays open.
    pub(crate) fn work(&self) {
        if let Some(entry) = self.entry.lock().take() {
            remove(&mut self.all.waiting.lock(), entry);
        }
    }

    /// Ends the server's turn.
    pub(crate) fn answered(&self) {
        self.was_answered.store(true, Ordering::Relaxed);
        self.wait();
    }

    /// Whether a new connection waits for room that only an active connection can give, by ending after its answer.
    pub(crate) fn should_end(&self) -> bool {
        self.all.is_crowded.load(Ordering::Relaxed)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.work();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// Connections that fill the room, each with the last byte of its client and whether it was answered. They have
    /// waited for their grace, the first one longest.
    fn open(clients: &[(u8, bool)]) -> (Arc<Connections>, Vec<Arc<Connection>>) {
        let all = Connections::new(clients.len());
        let open_one = |(index, (client, was_answered)): (usize, &(u8, bool))| {
            let connection = all.admit([127, 0, 0, *client].into()).now_or_never().unwrap();
            connection.work();
            let group = Group { client: connection.client, was_answered: *was_answered };
            let since = (Instant::now().checked_sub(GRACE).unwrap_or_else(Instant::now), index);
            all.waiting.lock().entry(group).or_default().insert(since, connection.close.clone());
            *connection.entry.lock() = Some((group, since));
            connection
        };
        let connections = clients.iter().enumerate().map(open_one).collect();
        (all, connections)
    }

    fn closed(connections: &[Arc<Connection>]) -> Vec<usize> {
        (0..connections.len()).filter(|index| connections[*index].closed().now_or_never().is_some()).collect()
    }

    #[test]
    fn the_oldest_connection_of_the_largest_client_goes_and_unanswered_ones_go_first() {
        let cases = [
            ([(1, true), (1, true), (1, false), (1, false)], 2),
            ([(1, false), (2, false), (2, false), (3, true)], 1),
            ([(1, true), (2, true), (2, true), (2, true)], 1),
            ([(1, false), (1, true), (1, true), (1, true)], 1),
        ];
        for (clients, expected) in cases {
            let (all, connections) = open(&clients);
            all.close_one();
            assert_eq!(closed(&connections), [expected], "{clients:?}");
        }
    }

    #[test]
    fn connections_at_work_stay_open_and_are_told_to_end_after_their_answers() {
        let (all, connections) = open(&[(1, true), (1, false)]);
        connections.iter().for_each(|connection| connection.work());
        assert!(!connections[0].should_end());
        all.close_one();
        assert!(closed(&connections).is_empty() && connections[0].should_end());
        connections[0].answered();
        drop(connections);
        assert!(all.waiting.lock().is_empty() && all.room.available_permits() == 2);
    }
}
