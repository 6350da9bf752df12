//! Starts the parts, connects them, and stops them in order.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{net::TcpListener, sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use witgate_api::format::{Format, Formats};
use witgate_cluster::{
    Cluster, Events, follow_catalog,
    tasks::{self, Task},
};
use witgate_evaluate::Evaluator;
use witgate_lookups::ClusterWorld;
use witgate_modules::Modules;
use witgate_webhook::{Admitter, Server};

use crate::{
    Error, Options, Services,
    admission::{Admission, Coverage, Peers, decisions::ReplicaLeases},
    audit::Audit,
    coverage::Follower,
    format::ClusterFormat,
    gate::{Gate, heartbeat::Heartbeat, passwords::Passwords, rotation::Rotation},
    health::Health,
    identity::{self, Identity},
    lease::Candidate,
    metrics::Gauges,
    readiness::Readiness,
    secret::{Issued, SharedSecret},
    services::PolicyWorld,
    staleness::Views,
    stored::{self, Stored},
    templating::{self, TemplateKinds},
    trust::{Serving, Trust},
    webhooks::Webhooks,
};

/// How long the writers get to notice that this replica no longer leads, before another may.
const STAND_DOWN: Duration = Duration::from_millis(250);

/// Runs one replica until `shutdown` completes and the requests under way are answered.
pub async fn run(
    options: Options,
    formats: &[Arc<dyn ClusterFormat>],
    cluster: Cluster,
    evaluator: Evaluator,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let address = SocketAddr::new(options.address, options.port);
    let listener = TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?;
    tracing::info!(%address, version = env!("CARGO_PKG_VERSION"), "starting");
    let forwarded = listen_for_port_forward(address).await;

    let (leading, stopping) = (watch::Sender::new(false), CancellationToken::new());
    let known = Arc::new(Formats::new(formats.iter().map(|format| format.clone() as Arc<dyn Format>).collect()));
    let views = Views::new(cluster.clone(), &options.namespace, known.clone());
    let mut candidate = Candidate::new(cluster.clone(), &options.namespace, options.pod_name.clone(), views.clone());
    let mut replica = Replica { options: Arc::new(options), cluster, leader: leading.subscribe(), tasks: Vec::new() };
    let tls = replica.start_certificates()?;
    let coverage = watch::Sender::new(Coverage::default());
    let services = replica.start_services(evaluator, known, TemplateKinds::new(formats), coverage.subscribe(), &tls);

    let controllers: Vec<_> = formats.iter().map(|format| format.controller(&services)).collect();
    for (format, controller) in formats.iter().zip(&controllers) {
        replica.tasks.push(tasks::spawn(format.name(), controller.clone().run()));
    }
    let world = Arc::new(PolicyWorld { cluster: services.world.clone(), formats: controllers.clone() });
    let peers = Peers { address, server_name: replica.options.server_name(), ca: tls.bundle.clone() };
    let admission = Admission::new(services.clone(), peers);
    let admitter = Admitter::new(services.evaluator.clone(), world.clone(), Some(admission.clone()));
    replica.tasks.push(tasks::spawn("policies", admission.clone().run(admitter.clone())));
    replica.tasks.push(tasks::spawn("templates", templating::run(services.clone())));
    let health = Health::default();
    replica.tasks.push(tasks::spawn("metrics", health.clone().run(services.clone())));
    let audit = Audit::new(services.clone(), world, &admission, admitter.subscribe());
    replica.start_rules(&services, &admitter, &tls, coverage.clone());
    let staleness = views.clone().follow(leading.subscribe(), coverage.clone());
    replica.tasks.push(tasks::spawn("noticing broken watches", staleness));

    let gauges = Gauges {
        leader: leading.subscribe(),
        issued: tls.issued,
        coverage: coverage.subscribe(),
        views: views.clone(),
    };
    let readiness = Arc::new(Readiness::new(tls.waiting, admission.progress(), views, stopping.clone()));
    let Options { namespace, pod_name, .. } = &*replica.options;
    let leases = ReplicaLeases::new(replica.cluster.client(), namespace, pod_name.clone(), address);
    let mut heartbeat = Heartbeat::new(leases, tls.passwords.clone(), leading.subscribe(), tls.all_take_new_passwords);
    let mut server = Server::new(admitter).with_tls(tls.serving).with_routes(admission.routes());
    server.registry().register_collector(Box::new(gauges));
    server.registry().register_collector(Box::new(health));
    audit.register_metrics(server.registry());
    replica.tasks.push(tasks::spawn("audit", audit.run()));
    for controller in &controllers {
        controller.register_metrics(server.registry());
        server = server.with_routes(controller.clone().routes());
    }
    let called = readiness.clone();
    let server = server.with_tally(move |answered| {
        called.note_call();
        for controller in &controllers {
            controller.count_request(answered);
        }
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
    options: Arc<Options>,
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

    fn start_services(
        &mut self,
        evaluator: Evaluator,
        formats: Arc<Formats>,
        template_kinds: TemplateKinds,
        coverage: watch::Receiver<Coverage>,
        tls: &Tls,
    ) -> Services {
        let Self { options, cluster, leader, tasks } = self;
        let world = ClusterWorld::new(cluster.clone(), &options.namespace, evaluator.limits().clone());
        let modules =
            Modules::new(cluster.clone(), evaluator.clone(), world.clone(), options.registries.clone(), leader.clone());
        tasks.push(tasks::spawn("lookups", world.clone().run()));
        tasks.push(tasks::spawn("modules", modules.clone().run(options.chunk_grace)));
        let (sender, catalog) = watch::channel(None);
        tasks.push(tasks::spawn("discovery", follow_catalog(cluster.clone(), sender)));
        Services {
            options: options.clone(),
            formats,
            template_kinds,
            cluster: cluster.clone(),
            catalog,
            evaluator,
            world,
            modules,
            events: Events::new(cluster.client(), &options.namespace, options.pod_name.clone()),
            namespace: options.namespace.clone(),
            exempt_namespaces: options.exempt_namespaces(),
            leader: leader.clone(),
            coverage,
            client_certificate: tls.serving.clone(),
            audit_results: watch::Sender::default(),
            format_policies: watch::Sender::default(),
            guarded_kinds: watch::Sender::default(),
            served_template_kinds: watch::Sender::default(),
        }
    }

    fn start_rules(&mut self, services: &Services, admitter: &Admitter, tls: &Tls, coverage: watch::Sender<Coverage>) {
        let Self { options, cluster, leader, tasks } = self;
        let (webhooks, (reaches, wanted)) = (Arc::new(Webhooks::new(cluster.account())), watch::channel(None));
        let write = webhooks.clone().run(
            leader.clone(),
            tls.bundle.clone(),
            tls.password.clone(),
            wanted,
            services.guarded_kinds.subscribe(),
        );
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
