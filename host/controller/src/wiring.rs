//! One replica: what its parts share, and how they are started, connected and stopped in order.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use rustls::client::ResolvesClientCert;
use tokio::{net::TcpListener, sync::watch, time::sleep};
use witgate_api::format::{Format, Formats};
use witgate_cluster::{Catalog, Cluster, Events, follow_catalog, tasks};
use witgate_evaluate::{Evaluator, Glob};
use witgate_lookups::ClusterWorld;
use witgate_modules::{Images, Modules, oci::TrustedRoots};
use witgate_webhook::{Admitter, Server};

use crate::{
    Error, LogWriter, Options,
    admission::{Admission, Coverage},
    audit::{Audit, AuditResults, AuditView},
    certificate::{Rollover, Tls, follow_secret},
    claims::Claims,
    format::{ClusterFormat, FormatPolicies, GuardedKinds},
    gate::{AccessControl, heartbeat::Heartbeat},
    health::Health,
    lease::LeaderElection,
    metrics::Metrics,
    recommended,
    schemas::CustomSchemas,
    templating::{self, TemplateKinds},
    webhooks::{self, Configurations},
    world::PolicyWorld,
};

/// How long the writers get to notice that this replica no longer leads, before another may.
const STEP_DOWN_DELAY: Duration = Duration::from_millis(250);

/// What the controllers of one replica share. Clones share everything.
#[derive(Clone)]
pub struct Services {
    pub options: Arc<Options>,
    pub formats: Arc<Formats>,
    pub template_kinds: TemplateKinds,
    pub cluster: Cluster,
    /// The cluster's kinds, kept current on every replica. None until they are known.
    pub catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub evaluator: Evaluator,
    pub world: ClusterWorld,
    pub modules: Modules,
    pub images: Images,
    pub events: Events,
    /// The namespace that witgate is installed in.
    pub namespace: String,
    /// The namespaces that the webhook rules leave out. A name may start or end with `*`.
    pub exempt_namespaces: Vec<String>,
    /// Whether this replica holds the lease.
    pub leader: watch::Receiver<bool>,
    pub coverage: watch::Receiver<Coverage>,
    /// For servers that ask witgate for a client certificate.
    pub client_certificate: Arc<dyn ResolvesClientCert>,
    /// What the cluster's policies say of existing objects. Only the lease holder has any.
    pub audit_results: watch::Sender<Option<Arc<AuditResults>>>,
    /// Each format's policies, by the format's name. The formats write this channel and the next two.
    pub format_policies: watch::Sender<BTreeMap<&'static str, FormatPolicies>>,
    /// The kinds that are sent to each of the formats' guards, by the guard's path.
    pub guarded_kinds: watch::Sender<BTreeMap<&'static str, GuardedKinds>>,
    /// The names of the formats' template kinds that exist and are witgate's to serve.
    pub served_template_kinds: watch::Sender<BTreeSet<&'static str>>,
    pub(crate) audit: Arc<AuditView>,
    pub(crate) claims: Arc<Claims>,
    pub(crate) tls: Arc<Tls>,
    /// The chart's webhook configurations. None until they are listed.
    pub(crate) configurations: watch::Receiver<Option<Configurations>>,
}

impl Services {
    pub fn is_exempt(&self, namespace: &str) -> bool {
        Glob::any_matches(&self.exempt_namespaces, namespace)
    }

    pub(crate) fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.cluster.client(), &self.namespace)
    }
}

/// Runs one replica until `shutdown` completes and the requests under way are answered. Without `decision_log`, it
/// logs no decision.
pub async fn run(
    options: Options,
    formats: &[Arc<dyn ClusterFormat>],
    cluster: Cluster,
    evaluator: Evaluator,
    decision_log: Option<LogWriter>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let roots = TrustedRoots::of_flags(&options.trusted_roots).map_err(Error::TrustedRoot)?;
    let address = SocketAddr::new(options.address, options.port);
    let listener = TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?;
    tracing::info!(%address, version = env!("CARGO_PKG_VERSION"), "starting");
    let forwarded = listen_for_port_forward(address).await;

    let leading = watch::Sender::new(false);
    let coverage = watch::Sender::new(Coverage::default());
    let (catalog, configurations) = (watch::Sender::new(None), watch::Sender::new(None));
    let tls = Arc::new(Tls::new(&options)?);
    let world = ClusterWorld::new(cluster.clone(), &options.namespace, evaluator.limits().clone());
    let registries = options.registries.clone();
    let of_images = [&registries[..], &options.image_registries].concat();
    let services = Services {
        images: Images::in_cluster(of_images, world.clone(), roots.clone(), evaluator.limits()),
        formats: Arc::new(Formats::new(formats.iter().map(|format| format.clone() as Arc<dyn Format>).collect())),
        template_kinds: TemplateKinds::new(formats),
        modules: Modules::new(
            cluster.clone(),
            evaluator.clone(),
            world.clone(),
            registries,
            roots,
            leading.subscribe(),
        ),
        events: Events::new(cluster.client(), &options.namespace, options.pod_name.clone()),
        namespace: options.namespace.clone(),
        exempt_namespaces: options.exempt_namespaces.iter().chain([&options.namespace]).cloned().collect(),
        options: Arc::new(options),
        cluster: cluster.clone(),
        catalog: catalog.subscribe(),
        evaluator,
        world,
        leader: leading.subscribe(),
        coverage: coverage.subscribe(),
        client_certificate: tls.serving.clone(),
        audit_results: watch::Sender::default(),
        format_policies: watch::Sender::default(),
        guarded_kinds: watch::Sender::default(),
        served_template_kinds: watch::Sender::default(),
        audit: Arc::default(),
        claims: Arc::default(),
        tls,
        configurations: configurations.subscribe(),
    };
    let mut running = vec![
        tasks::spawn("the webhook configurations", webhooks::follow(cluster.clone(), configurations)),
        tasks::spawn("the certificate's Secret", follow_secret(services.clone())),
        tasks::spawn("certificate changes", Rollover::default().run(services.clone())),
        tasks::spawn("lookups", services.world.clone().run()),
        tasks::spawn("claims", services.claims.clone().run(services.clone())),
        tasks::spawn("modules", services.modules.clone().run(services.options.chunk_grace)),
        tasks::spawn("discovery", follow_catalog(cluster, catalog)),
    ];

    let controllers: Vec<_> = formats.iter().map(|format| format.controller(&services)).collect();
    for (format, controller) in formats.iter().zip(&controllers) {
        running.push(tasks::spawn(format.name(), controller.clone().run()));
    }
    let world = Arc::new(PolicyWorld {
        cluster: services.world.clone(),
        images: services.images.clone(),
        claims: services.claims.clone(),
        schemas: CustomSchemas::new(services.cluster.client(), services.catalog.clone()),
        formats: controllers.clone(),
    });
    let admission = Admission::new(services.clone(), decision_log);
    let admitter = Admitter::new(services.evaluator.clone(), world.clone(), Some(admission.clone()));
    let health = Health::new(services.clone(), admission.progress());
    let metrics = Metrics { health: health.clone(), resources: Arc::default() };
    running.push(tasks::spawn("policies", admission.clone().run(admitter.clone())));
    running.push(tasks::spawn("baselines", admission.clone().keep_baselines(admitter.clone(), world.clone())));
    running.push(tasks::spawn("templates", templating::run(services.clone())));
    running.push(tasks::spawn("the recommended policies", recommended::run(health.clone())));
    running.push(tasks::spawn("metrics", metrics.clone().run()));
    let audit = Audit::new(services.clone(), world, &admission, admitter.subscribe());
    running.extend(webhooks::start(&services, &admitter, coverage.clone()));
    running.push(tasks::spawn("noticing broken watches", health.clone().follow(coverage)));

    let mut server = Server::new(admitter).with_tls(services.tls.serving.clone());
    server.routes = admission.routes();
    server.registry.register_collector(Box::new(metrics));
    audit.register_metrics(&mut server.registry);
    running.push(tasks::spawn("audit", audit.run()));
    for controller in &controllers {
        controller.register_metrics(&mut server.registry);
        server.routes.extend(controller.clone().routes());
    }
    let (called, probed) = (health.clone(), health.clone());
    server.tally = Box::new(move |answered| {
        called.note_call();
        for controller in &controllers {
            controller.count_request(answered);
        }
    });
    // The guard loads a new policy within its request's time.
    let evaluator = services.evaluator.clone();
    let compiling = std::thread::spawn(move || evaluator.compile_engines());
    server.readiness = Box::new(move || {
        probed.check_readiness()?;
        if compiling.is_finished() { Ok(()) } else { Err("compiling the engines".to_owned()) }
    });
    server.gate = Some(Box::new(AccessControl::new(services.clone())));
    server.probes = forwarded;

    let mut heartbeat = Heartbeat::new(services.clone());
    let mut election = LeaderElection::new(health.clone());
    let lead = async {
        tokio::select! {
            () = election.run(&leading) => {}
            () = shutdown => {}
        }
        tracing::info!("shutting down");
        health.stopping.cancel();
        leading.send_replace(false);
        sleep(STEP_DOWN_DELAY).await;
        election.release().await;
    };
    let serve = server.serve(listener, async {
        health.stopping.cancelled().await;
        sleep(services.options.shutdown_delay).await;
        admission.wait_for_followers().await;
    });
    tokio::select! {
        ((), ()) = async { tokio::join!(lead, serve) } => {}
        () = heartbeat.run(|| health.readiness().is_ok()) => {}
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
