use std::{future::pending, sync::atomic::AtomicUsize};

use futures::future::join_all;

use super::*;

const LIFE: Duration = Duration::from_secs(60);

/// A registry whose answers are the numbers of its requests.
struct Counted {
    cache: Arc<Cache>,
    requests: Arc<AtomicUsize>,
}

impl Counted {
    fn new(limit: &str, patience: Duration) -> Self {
        let limits = Limits::with(&[limit.parse().unwrap()]).unwrap();
        Self { cache: Arc::new(Cache::new(&limits, patience)), requests: Arc::default() }
    }

    /// The answer comes once `delay` has ended, and holds 64 KiB.
    async fn ask_with(
        &self,
        asker: &Asker,
        image: usize,
        delay: impl Future<Output: Send> + Send + 'static,
    ) -> Result<usize, OciError> {
        let requests = self.requests.clone();
        let fetch = async move {
            let number = requests.fetch_add(1, Relaxed);
            delay.await;
            Ok(Kept::new(number, 64 << 10, LIFE))
        };
        let step = Step { may_change: true, ..Step::at("registry", image) };
        self.cache.get(asker, step, fetch).await.map(|number| *number)
    }

    async fn ask(&self, asker: &Asker, image: usize) -> Result<usize, OciError> {
        self.ask_with(asker, image, tokio::task::yield_now()).await
    }

    fn let_pass(&self, time: Duration) {
        let mut state = self.cache.state.lock();
        state.owners.values_mut().flat_map(|entries| entries.all.values_mut()).for_each(|entry| entry.ended -= time);
    }
}

fn of_cluster(namespace: &str) -> Asker {
    Asker { owner: Owner::Cluster, namespace: namespace.to_owned(), is_confirming: false }
}

#[tokio::test]
async fn identical_steps_of_one_owner_share_a_request_and_its_answer_for_as_long_as_it_lives() {
    let (registry, askers) = (Counted::new("pull-time=2m", LIFE), [of_cluster("a"), of_cluster("b")]);
    let answers = join_all((0..100).map(|number| registry.ask(&askers[number % 2], 1))).await;
    assert_eq!(answers, vec![Ok(0); 100]);
    registry.let_pass(FAILURE_LIFE);
    assert_eq!(registry.ask(&askers[0], 1).await, Ok(0));
    assert_eq!(registry.ask(&Asker { is_confirming: true, ..of_cluster("a") }, 1).await, Ok(1));
    registry.let_pass(LIFE);
    assert_eq!(registry.ask(&askers[0], 1).await, Ok(2));
    assert_eq!(registry.ask(&Asker { owner: Owner::Tenant("a".to_owned()), ..of_cluster("a") }, 1).await, Ok(3));
}

#[tokio::test]
async fn a_slow_answer_that_comes_after_its_request_has_ended_serves_a_late_retry() {
    let (registry, asker) = (Counted::new("pull-time=2m", Duration::ZERO), of_cluster("a"));
    let (answer, answered) = tokio::sync::oneshot::channel();
    assert!(registry.ask_with(&asker, 1, answered).now_or_never().is_none());
    answer.send(()).unwrap();
    while !registry.cache.state.lock().pending.is_empty() {
        tokio::task::yield_now().await;
    }
    registry.let_pass(LIFE);
    assert_eq!(registry.ask(&asker, 1).await, Ok(0));
}

#[tokio::test]
async fn a_namespace_whose_turns_are_all_taken_holds_up_no_other_even_for_the_same_image() {
    let (registry, stuck, other) = (Counted::new("pull-time=2m", LIFE), of_cluster("a"), of_cluster("b"));
    let mut flood: Vec<_> = (0..100).map(|image| registry.ask_with(&stuck, image, pending::<()>()).boxed()).collect();
    assert!(flood.iter_mut().all(|asking| asking.now_or_never().is_none()));
    registry.ask(&other, 99).await.unwrap();
    assert_eq!(registry.requests.load(Relaxed), 9);
}

#[tokio::test]
async fn a_registry_that_has_timed_out_is_not_waited_for_again_until_it_answers() {
    let (registry, asker) = (Counted::new("pull-time=200ms", Duration::from_millis(6)), of_cluster("a"));
    let failure = async |image| registry.ask_with(&asker, image, pending::<()>()).await.unwrap_err().to_string();
    assert_eq!(failure(0).await, "the lookup exceeded the pull-time limit of 200ms");
    // More than there are turns, and none of those that get no turn waits for one.
    assert_eq!(join_all((1..=20).map(&failure)).await[19], "the registry does not answer");
    assert!(registry.requests.load(Relaxed) <= 9);
    while registry.ask(&asker, 21).await.is_err() {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn a_namespace_with_many_images_makes_room_from_its_own_entries() {
    let (registry, modest, busy) = (Counted::new("lookup-cache=256Ki", LIFE), of_cluster("a"), of_cluster("b"));
    registry.ask(&modest, 0).await.unwrap();
    for image in 1..200 {
        registry.ask(&busy, image).await.unwrap();
    }
    assert!(registry.cache.state.lock().owners[&Owner::Cluster].all.len() < 16);
    assert_eq!((registry.ask(&modest, 0).await, registry.ask(&busy, 199).await), (Ok(0), Ok(199)));
}
