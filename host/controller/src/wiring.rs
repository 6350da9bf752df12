//! Starts the parts, connects them, and stops them in order.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpListener, sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use witgate_api::format::{Format, Formats};
use witgate_cluster::{Cluster, Events, follow_catalog, tasks};
use witgate_evaluate::Evaluator;
use witgate_lookups::ClusterWorld;
use witgate_modules::Modules;
use witgate_webhook::{Admitter, Server};

use crate::{
    Error, Options, Services,
    admission::{Admission, Coverage, decisions::Replicas},
    audit::Audit,
    certificate::Tls,
    format::ClusterFormat,
    gate::{AccessControl, heartbeat::Heartbeat},
    lease::LeaderElection,
    metrics::{ReplicaMetrics, ResourceStates},
    readiness::Readiness,
    staleness::WatchHealth,
    templating::{self, TemplateKinds},
    webhooks,
    world::PolicyWorld,
};

/// How long the writers get to notice that this replica no longer leads, before another may.
const STEP_DOWN_DELAY: Duration = Duration::from_millis(250);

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

    let leading = watch::Sender::new(false);
    let coverage = watch::Sender::new(Coverage::default());
    let stopping = CancellationToken::new();
    let (sender, stored) = watch::channel(None);
    let mut running = vec![tasks::spawn("the webhook configurations", webhooks::follow(cluster.clone(), sender))];
    let tls = Tls::start(&options, &cluster, leading.subscribe(), stored.clone(), &mut running)?;
    let (services, service_tasks) =
        start_services(options, formats, cluster, evaluator, leading.subscribe(), coverage.subscribe(), &tls);
    running.extend(service_tasks);

    let controllers: Vec<_> = formats.iter().map(|format| format.controller(&services)).collect();
    for (format, controller) in formats.iter().zip(&controllers) {
        running.push(tasks::spawn(format.name(), controller.clone().run()));
    }
    let world = Arc::new(PolicyWorld { cluster: services.world.clone(), formats: controllers.clone() });
    let replicas = Replicas::new(&services, tls.bundle.subscribe());
    let admission = Admission::new(services.clone(), replicas.clone());
    let admitter = Admitter::new(services.evaluator.clone(), world.clone(), Some(admission.clone()));
    running.push(tasks::spawn("policies", admission.clone().run(admitter.clone())));
    running.push(tasks::spawn("templates", templating::run(services.clone())));
    let resources = ResourceStates::default();
    running.push(tasks::spawn("metrics", resources.clone().run(services.clone())));
    let audit = Audit::new(services.clone(), world, &admission, admitter.subscribe());
    running.extend(webhooks::start(&services, &admitter, &tls, stored, coverage.clone()));
    let watches = WatchHealth::new(&services);
    running.push(tasks::spawn("noticing broken watches", watches.clone().follow(coverage)));

    let readiness = Arc::new(Readiness::new(&tls, admission.progress(), watches.clone(), stopping.clone()));
    let metrics = ReplicaMetrics { services: services.clone(), issued: tls.issued.clone(), watches: watches.clone() };
    let mut server = Server::new(admitter).with_tls(tls.serving.clone()).with_routes(admission.routes());
    server.registry().register_collector(Box::new(metrics));
    server.registry().register_collector(Box::new(resources));
    audit.register_metrics(server.registry());
    running.push(tasks::spawn("audit", audit.run()));
    for controller in &controllers {
        controller.register_metrics(server.registry());
        server = server.with_routes(controller.clone().routes());
    }
    let called = readiness.clone();
    let probed = readiness.clone();
    let server = server
        .with_tally(move |answered| {
            called.note_call();
            for controller in &controllers {
                controller.count_request(answered);
            }
        })
        .with_readiness(move || probed.check())
        .with_gate(AccessControl::new(&services, tls.passwords.clone()))
        .with_probes_on(forwarded);

    let mut heartbeat = Heartbeat::new(replicas, tls, leading.subscribe());
    let mut election = LeaderElection::new(&services, watches);
    let lead = async {
        tokio::select! {
            () = election.run(&leading) => {}
            () = shutdown => {}
        }
        tracing::info!("shutting down");
        stopping.cancel();
        leading.send_replace(false);
        sleep(STEP_DOWN_DELAY).await;
        election.release().await;
    };
    let serve = server.serve(listener, async {
        stopping.cancelled().await;
        sleep(services.options.shutdown_delay).await;
    });
    tokio::select! {
        ((), ()) = async { tokio::join!(lead, serve) } => {}
        () = heartbeat.run(|| readiness.state().is_ok()) => {}
        name = tasks::first_to_fail() => return Err(Error::Stopped(name)),
    }
    drop(running);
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

fn start_services(
    options: Options,
    formats: &[Arc<dyn ClusterFormat>],
    cluster: Cluster,
    evaluator: Evaluator,
    leader: watch::Receiver<bool>,
    coverage: watch::Receiver<Coverage>,
    tls: &Tls,
) -> (Services, [tasks::Task; 3]) {
    let world = ClusterWorld::new(cluster.clone(), &options.namespace, evaluator.limits().clone());
    let modules =
        Modules::new(cluster.clone(), evaluator.clone(), world.clone(), options.registries.clone(), leader.clone());
    let (sender, catalog) = watch::channel(None);
    let running = [
        tasks::spawn("lookups", world.clone().run()),
        tasks::spawn("modules", modules.clone().run(options.chunk_grace)),
        tasks::spawn("discovery", follow_catalog(cluster.clone(), sender)),
    ];
    let services = Services {
        formats: Arc::new(Formats::new(formats.iter().map(|format| format.clone() as Arc<dyn Format>).collect())),
        template_kinds: TemplateKinds::new(formats),
        events: Events::new(cluster.client(), &options.namespace, options.pod_name.clone()),
        namespace: options.namespace.clone(),
        exempt_namespaces: options.exempt_namespaces(),
        options: Arc::new(options),
        cluster,
        catalog,
        evaluator,
        world,
        modules,
        leader,
        coverage,
        client_certificate: tls.serving.clone(),
        audit_results: watch::Sender::default(),
        format_policies: watch::Sender::default(),
        guarded_kinds: watch::Sender::default(),
        served_template_kinds: watch::Sender::default(),
    };
    (services, running)
}
