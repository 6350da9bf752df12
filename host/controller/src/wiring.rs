//! Starts the parts, connects them, and stops them in order.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{net::TcpListener, sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use witgate_admission::{Admission, Coverage, Peers, decisions::ReplicaLeases};
use witgate_audit::Audit;
use witgate_cluster::{
    Cluster, Events, Mode, follow_catalog,
    tasks::{self, Task},
};
use witgate_evaluate::Evaluator;
use witgate_gatekeeper::Gatekeeper;
use witgate_lookups::ClusterWorld;
use witgate_modules::{Modules, Puller};
use witgate_services::Services;
use witgate_webhook::{Admitter, Server};

use crate::{
    Error, Options,
    coverage::Follower,
    gate::{Gate, heartbeat::Heartbeat, passwords::Passwords, rotation::Rotation},
    health::Health,
    identity::{self, Identity},
    lease::Candidate,
    metrics::Gauges,
    readiness::Readiness,
    secret::{Issued, SharedSecret},
    staleness::Views,
    stored::{self, Stored},
    trust::{Serving, Trust},
    webhooks::Webhooks,
};

/// How long the writers get to notice that this replica no longer leads, before another may.
const STAND_DOWN: Duration = Duration::from_millis(250);

/// Runs one replica until `shutdown` completes and the requests under way are answered.
pub async fn run(
    options: Options,
    cluster: Cluster,
    evaluator: Evaluator,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let address = SocketAddr::new(options.address, options.port);
    let listener = TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?;
    tracing::info!(%address, version = env!("CARGO_PKG_VERSION"), "starting");
    let forwarded = listen_for_port_forward(address).await;

    let (leading, stopping) = (watch::Sender::new(false), CancellationToken::new());
    let views = Views::new(cluster.clone(), &options.namespace);
    let mut candidate = Candidate::new(cluster.clone(), &options.namespace, options.pod_name.clone(), views.clone());
    let mut replica = Replica { options, cluster, leader: leading.subscribe(), tasks: Vec::new() };
    let tls = replica.start_certificates()?;
    let coverage = watch::Sender::new(Coverage::default());
    let peers = Peers { address, server_name: replica.options.server_name(), ca: tls.bundle.clone() };
    let (services, health) = (replica.start_services(evaluator), Health::default());
    let (admission, admitter, gatekeeper) = replica.start_policies(&services, coverage.subscribe(), peers, &tls);
    let nco_mode = replica.start_templates(&services, coverage.subscribe());
    replica.tasks.push(tasks::spawn("metrics", health.clone().run(services.clone())));
    let audit = Audit::new(witgate_audit::Setup {
        services: services.clone(),
        options: replica.options.audit(),
        gatekeeper: gatekeeper.clone(),
        sets: admitter.subscribe(),
        progress: admission.progress(),
        loading: admission.loading(),
    });
    replica.start_rules(&services, &admitter, &tls, nco_mode, coverage.clone());
    let staleness = views.clone().follow(leading.subscribe(), coverage.clone());
    replica.tasks.push(tasks::spawn("noticing broken watches", staleness));

    let gauges = Gauges {
        leader: leading.subscribe(),
        issued: tls.issued,
        coverage: coverage.subscribe(),
        views: views.clone(),
    };
    let readiness = Arc::new(Readiness::new(tls.waiting, admission.progress(), views, stopping.clone()));
    let Options { namespace, pod_name, .. } = &replica.options;
    let leases = ReplicaLeases::new(replica.cluster.client(), namespace, pod_name.clone(), address);
    let mut heartbeat = Heartbeat::new(leases, tls.passwords.clone(), leading.subscribe(), tls.all_take_new_passwords);
    let mut server = Server::new(admitter).with_tls(tls.serving).with_routes(admission.routes());
    server.registry().register_collector(Box::new(gauges));
    server.registry().register_collector(Box::new(health));
    audit.register_metrics(server.registry());
    replica.tasks.push(tasks::spawn("audit", audit.run()));
    gatekeeper.register_metrics(server.registry());
    let called = readiness.clone();
    let server = server.with_routes(gatekeeper.routes()).with_tally(move |answered| {
        called.note_call();
        gatekeeper.tally(answered);
    });
    let probed = readiness.clone();
    let server = server.with_readiness(move || probed.check());
    let server =
        server.with_gate(Gate::new(tls.passwords, replica.cluster.client(), replica.options.exempt_namespaces()));

    let server = server.with_probes_on(forwarded);

    let lead = async {
        tokio::select! {
            () = candidate.campaign(&leading) => {}
            () = shutdown => {}
        }
        tracing::info!("shutting down");
        stopping.cancel();
        leading.send_replace(false);
        sleep(STAND_DOWN).await;
        candidate.resign().await;
    };
    let serve = server.serve(listener, async {
        stopping.cancelled().await;
        sleep(replica.options.shutdown_delay).await;
    });
    tokio::select! {
        ((), ()) = async { tokio::join!(lead, serve) } => {}
        () = heartbeat.run(|| readiness.state().is_ok()) => {}
        name = tasks::first_to_fail() => return Err(Error::Stopped(name)),
    }
    drop(replica);
    heartbeat.withdraw().await;
    Ok(())
}

/// `kubectl port-forward` dials 127.0.0.1 in the Pod. On a shared network that may be taken, which stops no replica.
async fn listen_for_port_forward(address: SocketAddr) -> Option<TcpListener> {
    if address.ip() == Ipv4Addr::LOCALHOST || address.ip().is_unspecified() {
        return None;
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, address.port())).await;
    listener.inspect_err(|error| tracing::info!(%error, "cannot listen on 127.0.0.1 for `kubectl port-forward`")).ok()
}

struct Replica {
    options: Options,
    cluster: Cluster,
    leader: watch::Receiver<bool>,
    tasks: Vec<Task>,
}

/// What the tasks that look after the certificate give to the rest.
struct Tls {
    serving: Arc<Serving>,
    issued: watch::Receiver<Issued>,
    stored: watch::Receiver<Option<Stored>>,
    bundle: watch::Receiver<String>,
    passwords: Arc<Passwords>,
    password: watch::Receiver<String>,
    all_take_new_passwords: watch::Sender<bool>,
    waiting: watch::Receiver<Option<String>>,
}

impl Replica {
    fn start_certificates(&mut self) -> Result<Tls, Error> {
        let Self { options, cluster, leader, tasks } = self;
        let (server_name, lifetime, now) = (options.server_name(), options.certificate_lifetime, SystemTime::now());
        let failed = |cause| Error::Certificate { server_name: server_name.clone(), cause };
        let interim = identity::issue(&server_name, now, lifetime).map_err(|error| failed(error.to_string()))?;
        let interim = Identity::read(&interim, &server_name, now).map_err(|error| failed(error.to_string()))?;

        let lifetime = (!options.external_certificate).then_some(lifetime);
        let secret = SharedSecret::new(cluster.account(), &options.namespace, server_name, lifetime);
        let (sender, issued) = watch::channel(SharedSecret::unread());
        tasks.push(tasks::spawn("the certificate's Secret", secret.run(sender, leader.clone())));
        let (sender, stored) = watch::channel(None);
        tasks.push(tasks::spawn("the webhook configurations", stored::follow(cluster.clone(), sender)));

        let all_take_new_passwords = watch::Sender::new(false);
        let trust = Trust {
            issued: issued.clone(),
            stored: stored.clone(),
            serving: Arc::new(Serving::new(&interim)),
            bundle: watch::Sender::default(),
            passwords: Arc::default(),
            rotation: Rotation::new(leader.clone(), all_take_new_passwords.subscribe()),
            waiting: watch::Sender::new(Some("a certificate".to_owned())),
        };
        let tls = Tls {
            serving: trust.serving.clone(),
            issued,
            stored,
            bundle: trust.bundle.subscribe(),
            passwords: trust.passwords.clone(),
            password: trust.rotation.password(),
            all_take_new_passwords,
            waiting: trust.waiting.subscribe(),
        };
        tasks.push(tasks::spawn("certificate changes", trust.run()));
        Ok(tls)
    }

    fn start_services(&mut self, evaluator: Evaluator) -> Services {
        let Self { options, cluster, leader, tasks } = self;
        let world = ClusterWorld::new(cluster.clone(), &options.namespace, evaluator.limits().clone());
        let puller = Puller::new(options.registries.clone(), world.clone(), evaluator.limits().clone(), leader.clone());
        let modules = Modules::new(cluster.clone(), evaluator.clone(), puller);
        let module_options = witgate_modules::Options { chunk_grace: options.chunk_grace };
        tasks.push(tasks::spawn("lookups", world.clone().run()));
        tasks.push(tasks::spawn("modules", modules.clone().run(module_options, leader.clone())));
        let (sender, catalog) = watch::channel(None);
        tasks.push(tasks::spawn("discovery", follow_catalog(cluster.clone(), sender)));
        Services {
            cluster: cluster.clone(),
            catalog,
            evaluator,
            world,
            modules,
            events: Events::new(cluster.client(), &options.namespace, options.pod_name.clone()),
            namespace: options.namespace.clone(),
            exempt_namespaces: options.exempt_namespaces(),
            leader: leader.clone(),
        }
    }

    fn start_policies(
        &mut self,
        services: &Services,
        coverage: watch::Receiver<Coverage>,
        peers: Peers,
        tls: &Tls,
    ) -> (Admission, Admitter, Gatekeeper) {
        let Self { options, tasks, .. } = self;
        let gatekeeper = Gatekeeper::new(witgate_gatekeeper::Setup {
            services: services.clone(),
            options: options.gatekeeper.clone(),
            coverage: coverage.clone(),
            identity: tls.serving.clone(),
        });
        let admission = Admission::new(witgate_admission::Setup {
            services: services.clone(),
            instance: options.pod_name.clone(),
            tenant_rules: Arc::new(options.tenant_rules()),
            coverage,
            peers,
            contribution: gatekeeper.contribution(),
        });
        let admitter = Admitter::new(services.evaluator.clone(), gatekeeper.world(), Some(admission.observer()));
        tasks.push(tasks::spawn("policies", admission.clone().run(admitter.clone())));
        tasks.push(tasks::spawn("Gatekeeper's kinds", gatekeeper.clone().run()));
        (admission, admitter, gatekeeper)
    }

    /// Gives the mode for namespace-configuration-operator's kinds.
    fn start_templates(
        &mut self,
        services: &Services,
        coverage: watch::Receiver<Coverage>,
    ) -> watch::Receiver<Option<Mode>> {
        let (mode, settled_mode) = watch::channel(None);
        let (options, (owned, owns_configs)) = (&self.options.nco, watch::channel(false));
        let nco = witgate_nco::Setup { services: services.clone(), options: options.clone(), owned, mode };
        let templating = witgate_templating::Setup {
            services: services.clone(),
            configs: options.settings(),
            owns_configs,
            coverage,
        };
        self.tasks.push(tasks::spawn("namespace-configuration-operator's kinds", witgate_nco::run(nco)));
        self.tasks.push(tasks::spawn("templates", witgate_templating::run(templating)));
        settled_mode
    }

    fn start_rules(
        &mut self,
        services: &Services,
        admitter: &Admitter,
        tls: &Tls,
        nco_mode: watch::Receiver<Option<Mode>>,
        coverage: watch::Sender<Coverage>,
    ) {
        let Self { options, cluster, leader, tasks } = self;
        let (webhooks, (reaches, wanted)) = (Arc::new(Webhooks::new(cluster.account())), watch::channel(None));
        let write = webhooks.clone().run(leader.clone(), tls.bundle.clone(), tls.password.clone(), wanted, nco_mode);
        tasks.push(tasks::spawn("writing the webhook rules", write));
        let follower = Follower {
            sets: admitter.subscribe(),
            catalog: services.catalog.clone(),
            stored: tls.stored.clone(),
            leading: leader.clone(),
            world: services.world.clone(),
            exempt_namespaces: options.exempt_namespaces(),
            tenant_rules: options.tenant_rules(),
            webhooks,
            reaches,
            coverage,
        };
        tasks.push(tasks::spawn("deriving the webhook rules", follower.run()));
    }
}
