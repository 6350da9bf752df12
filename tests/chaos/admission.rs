//! Two replicas answer requests while they and the API server restart, and policies, waivers and Namespaces change.

mod history;
mod model;

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use futures::future::join_all;
use history::{Answer, Counts, History, Span};
use model::{Model, NAMESPACES, POLICIES, Policy, Request, Write};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use witgate_fuzz::Random;
use witgate_tests::{AggregatedApi, Behaviour, Refusal, Setup, TestCluster, User, items, text, wait};

const CLIENTS: u64 = 3;
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
enum Disruption {
    KillReplica,
    StopReplica,
    KillBothReplicas,
    RestartApiServer,
    KillReplicaAndApiServer,
}

struct Run<'a> {
    cluster: &'a TestCluster,
    history: RefCell<History>,
    is_over: RefCell<bool>,
    /// Held during each change.
    changing: tokio::sync::Mutex<()>,
}

#[tokio::test]
async fn every_answer_agrees_with_the_model() {
    let values = json!({"tenants": {"kinds": model::KINDS}});
    let cluster = TestCluster::start(Setup::new().values(values).replicas(2).stopped()).await;
    let _odd = AggregatedApi::start(&cluster, "odd.example.com", Behaviour::Odd).await;
    let _dead = AggregatedApi::start(&cluster, "dead.example.com", Behaviour::Dead).await;
    for replica in cluster.replicas() {
        replica.spawn().await;
    }
    cluster.serving().await;
    let (seed, model) = (witgate_fuzz::seed(), Model::default());
    for object in model.objects() {
        wait("the first objects to be stored", async || cluster.admin().apply(&object).await).await;
    }

    let history = History::new(model.clone()).into();
    let run = Run { cluster: &cluster, history, is_over: false.into(), changing: ().into() };
    let random = |stream| Random::new(seed.wrapping_mul(100).wrapping_add(stream));
    let clients = join_all((0..CLIENTS).map(|client| run.send_requests(random(2 + client))));
    tokio::join!(run.disrupt(random(0)), run.change(model, random(1)), run.read_statuses(), clients);

    let history = run.history.into_inner();
    let (counts, faults) = history.check();
    let (changes, disruptions, outages) = (history.models.len() - 1, history.notes.len(), history.outages.len());
    println!(
        "seed {seed}: {changes} changes, {disruptions} disruptions, {outages} outages of the API server: {counts:#?}"
    );
    assert!(
        faults.is_empty(),
        "seed {seed}: {} faults, such as\n{}",
        faults.len(),
        faults[..faults.len().min(20)].join("\n")
    );
    let Counts { must_be_denied, must_be_admitted, .. } = counts;
    assert!(must_be_denied > 0 && must_be_admitted > 0, "the run checked too little");
}

impl Run<'_> {
    fn goes_on(&self) -> bool {
        !*self.is_over.borrow()
    }

    /// Each kind of disruption once, and again in a new order for as long as the environment asks.
    async fn disrupt(&self, mut random: Random) {
        use Disruption::*;
        let (start, length) = (Instant::now(), witgate_fuzz::length());
        while self.goes_on() {
            let mut round = vec![KillReplica, StopReplica, KillBothReplicas, RestartApiServer, KillReplicaAndApiServer];
            while !round.is_empty() {
                sleep(millis(4000 + random.below(6000))).await;
                let longest_outage = if length.is_some() { 30_000 } else { 5000 };
                let (disruption, outage) =
                    (round.remove(random.below(round.len())), millis(random.below(longest_outage)));
                self.cause(disruption, random.below(2), outage).await;
                self.await_readiness().await;
            }
            *self.is_over.borrow_mut() = start.elapsed() >= length.unwrap_or_default();
        }
    }

    async fn cause(&self, disruption: Disruption, chosen: usize, outage: Duration) {
        let (cluster, from) = (self.cluster, Instant::now());
        let replicas: Vec<_> = cluster.replicas().collect();
        let victims = match disruption {
            Disruption::RestartApiServer => &[],
            Disruption::KillBothReplicas => &replicas[..],
            _ => &replicas[chosen..=chosen],
        };
        self.history.borrow_mut().notes.push((from, format!("{disruption:?} {chosen}")));
        for replica in victims {
            if let Disruption::StopReplica = disruption {
                assert!(replica.stop().await.success());
            } else {
                replica.kill();
                self.history.borrow_mut().kills.push(Instant::now());
            }
        }
        if let Disruption::RestartApiServer | Disruption::KillReplicaAndApiServer = disruption {
            cluster.kill_api_server();
            sleep(outage).await;
            cluster.start_api_server().await;
            self.history.borrow_mut().outages.push(Span::since(from));
        }
        for replica in victims {
            replica.spawn().await;
        }
        cluster.serving().await;
        if let Disruption::KillBothReplicas = disruption {
            self.history.borrow_mut().without_replicas.push(Span::since(from));
        }
    }

    /// The next change of a policy would hide that its status is stuck, so changes wait for this.
    async fn await_readiness(&self) {
        let _changing = self.changing.lock().await;
        let specs = self.history.borrow().models.last().expect("there is a first model").1.specs;
        for (policy, _) in POLICIES.iter().zip(specs).filter(|(_, spec)| spec.is_some()) {
            let admin = self.cluster.admin();
            wait("each policy to be Ready", async || match is_ready(admin, policy).await {
                Some(true) => Ok(()),
                _ => Err(admin.get_text(policy.path).await),
            })
            .await;
        }
    }

    async fn change(&self, mut model: Model, mut random: Random) {
        while self.goes_on() {
            let changing = self.changing.lock().await;
            let (write, from) = (model.change(&mut random), Instant::now());
            // A write that got no answer may have been stored, so it is repeated until it is known to be.
            let written = wait("a change to be stored", async || match store(self.cluster.admin(), &write).await {
                Err(refusal) if !refusal.message.contains("denied the request") => Err(refusal),
                answer => Ok(answer),
            });
            written.await.unwrap_or_else(|refusal| panic!("{write:?} was refused: {refusal}"));
            self.history.borrow_mut().models.push((Span::since(from), model.clone()));
            drop(changing);
            sleep(millis(200 + random.below(800))).await;
        }
    }

    async fn read_statuses(&self) {
        while self.goes_on() {
            let from = Instant::now();
            if let Ok(ready) =
                timeout(PATIENCE, join_all(POLICIES.iter().map(|policy| is_ready(self.cluster.admin(), policy)))).await
            {
                let ready = ready.into_iter().map(Option::unwrap_or_default).collect();
                self.history.borrow_mut().statuses.push((Span::since(from), ready));
            }
            sleep(millis(200)).await;
        }
    }

    async fn send_requests(&self, mut random: Random) {
        let user = self.cluster.admin().dry_run();
        while self.goes_on() {
            let (request, from) = (Request::any(&mut random), Instant::now());
            let answer = timeout(PATIENCE, user.within(NAMESPACES[request.namespace]).create(request.object())).await;
            let answer = match answer {
                Ok(Ok(_)) => Answer::Admitted,
                Ok(Err(refusal)) if refusal.message.contains(model::DENIAL) => Answer::Denied(refusal.message),
                Ok(Err(refusal)) => Answer::Failed(refusal.message),
                Err(late) => Answer::Failed(late.to_string()),
            };
            self.history.borrow_mut().requests.push((Span::since(from), request, answer));
            sleep(millis(25)).await;
        }
    }
}

/// None if it cannot be read.
async fn is_ready(admin: &User, policy: &Policy) -> Option<bool> {
    let stored: Value = serde_json::from_str(&admin.get_text(policy.path).await.ok()?).ok()?;
    let is_current = |condition: &&Value| condition["observedGeneration"] == stored["metadata"]["generation"];
    let mut conditions = items(&stored["status"]["conditions"]).filter(is_current);
    Some(conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"))
}

async fn store(admin: &User, write: &Write) -> Result<(), Refusal> {
    match write {
        Write::Apply(object) => admin.apply(object).await.map(drop),
        Write::Delete(object) => {
            let admin = admin.within(object["metadata"]["namespace"].as_str().unwrap_or("default"));
            let [api_version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"].map(|path| text(object, path));
            admin.delete(api_version, kind, name).await.or_else(|refusal| {
                let is_gone = refusal.code == 404 && refusal.message.contains(&json!(name).to_string());
                if is_gone { Ok(()) } else { Err(refusal) }
            })
        }
    }
}

fn millis(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}
