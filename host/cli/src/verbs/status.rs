//! `witgate status`: what is failing, in conflict, left over, paused, slow or denying.
//!
//! It reads statuses, Events, inventories and the lease with the caller's own rights, so it also works while every
//! replica is down. With `-A` it also has the API server call the webhook, and with `-n` it asks the replicas what
//! applies to the namespace.

pub(super) mod controller;
mod namespace;
mod workloads;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::Write,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use k8s_openapi::{
    api::core::v1::Event,
    apimachinery::pkg::apis::meta::v1::Condition,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, ListParams, ObjectList, ObjectMeta},
    core::Request,
};
use serde::{Deserialize, Serialize};
use witgate_api::{
    GROUP,
    format::{Kind, Role},
    model::Id,
    resources::{KINDS, TemplateProblem},
};
use witgate_cluster::{Backoff, Cluster, ConnectOptions, explain};
use witgate_controller::{format::served_kinds, templating::LEFT_OVER};
use witgate_evaluate::{Applying, Files};
use witgate_reconcile::{Inventory, Leftover, leftovers};

use crate::{
    formats::{FORMATS, FormatOptions},
    output::{Output, print, write_json},
    terminal::{self, printable},
};

/// As long as an API server keeps Events by default.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// A controller that works has reported on a change long before this.
const UNREPORTED: SignedDuration = SignedDuration::from_secs(120);
const USUAL_NAMESPACE: &str = "witgate-system";
/// Beside policies and templates, these kinds of witgate have the condition `Ready`.
const OTHER_KINDS: [&str; 3] = ["WasmModule", "ClusterWasmModule", "PolicyWaiver"];

#[derive(clap::Args)]
#[command(after_help = "\
Exits with 1 if something is failing or conflicts with another writer.

Examples:
  witgate status -n team-a
  witgate status -A -o json")]
pub(crate) struct Args {
    /// The namespace to show [default: the kubeconfig context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Show all namespaces, cluster policies and templates, other projects' kinds, and the controller
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Check only the controller: whether a replica holds the lease, and whether the API server can call the webhooks
    #[arg(long, conflicts_with_all = ["namespace", "all_namespaces"])]
    controller: bool,
    /// While something is failing, check again for up to this long
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    wait: u32,
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    connect: ConnectOptions,
}

impl Args {
    /// None for all namespaces.
    fn namespace_in<'a>(&'a self, cluster: &'a Cluster) -> Option<&'a str> {
        (!self.all_namespaces).then(|| self.namespace.as_deref().unwrap_or(cluster.default_namespace()))
    }
}

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
enum Trouble {
    Failing,
    #[serde(rename = "foughtOver")]
    Conflict,
    LeftOver,
    Narrowed,
    Paused,
    Pending,
    Slow,
    PodsRefused,
    Denying,
    Warning,
}

impl Trouble {
    fn of(reason: &str) -> Self {
        match reason {
            "Contested" | "Claimed" | "Feedback" => Self::Conflict,
            "Paused" | "Expired" => Self::Paused,
            "Progressing" | "Waiting" => Self::Pending,
            _ => Self::Failing,
        }
    }

    fn heading(self) -> &'static str {
        match self {
            Self::Failing => "Failing",
            Self::Conflict => "Conflicts with another writer",
            Self::LeftOver => "Left over",
            Self::Narrowed => "Kept from the webhooks",
            Self::Paused => "Paused or expired",
            Self::Pending => "Not in force yet",
            Self::Slow => "Slow in the last hour",
            Self::PodsRefused => "Workloads whose Pods are refused",
            Self::Denying => "Denying in the last hour",
            Self::Warning => "Warning in the last hour",
        }
    }
}

#[derive(Serialize)]
struct Item {
    trouble: Trouble,
    #[serde(flatten)]
    id: Id,
    reason: String,
    message: String,
    /// For a leftover, the command that finishes what witgate did not do.
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<String>,
}

impl Item {
    fn new(trouble: Trouble, id: Id, reason: String, message: String) -> Self {
        Self { trouble, id, reason, message, command: None }
    }

    fn of_controller(trouble: Trouble, namespace: Option<&str>, reason: &str, message: impl Into<String>) -> Self {
        let namespace = namespace.map(str::to_owned);
        let id = Id { kind: "Deployment".to_owned(), namespace, name: "witgate".to_owned() };
        Self::new(trouble, id, reason.to_owned(), message.into())
    }

    /// An object that witgate keeps, because it cannot be sure that it should be deleted.
    fn of_leftover(Leftover { owner, object, message, command }: Leftover) -> Self {
        let id = Id { kind: object.kind, namespace: object.namespace, name: object.name };
        Self { command, ..Self::new(Trouble::LeftOver, id, LEFT_OVER.to_owned(), format!("from {owner}: {message}")) }
    }

    /// For a tenant, who may not read inventories.
    fn of_leftover_event(event: &Event) -> Option<Self> {
        let reason = event.reason.clone().filter(|reason| reason == LEFT_OVER)?;
        let about = event.involved_object.clone();
        let id = Id { kind: about.kind?, namespace: about.namespace, name: about.name? };
        Some(Self::new(Trouble::LeftOver, id, reason, event.message.clone()?))
    }
}

#[derive(Default, Serialize)]
struct Report {
    resources: usize,
    ready: usize,
    items: Vec<Item>,
    /// The cluster's policies and the waivers that apply to the namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    applying: Option<Applying>,
    /// What could not be learned, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unknown: Vec<String>,
}

/// Any of witgate's kinds, without its spec.
#[derive(Clone, Deserialize)]
struct StoredResource {
    metadata: ObjectMeta,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    problems: Vec<TemplateProblem>,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = Cluster::connect(&args.connect).await?;
    let (deadline, mut backoff) = (Instant::now() + Duration::from_secs(args.wait.into()), Backoff::default());
    let mut report = loop {
        let report = if args.controller {
            report_on_controller(&cluster.client()).await?
        } else {
            report(&cluster, &args).await?
        };
        if !report.is_failing() || Instant::now() >= deadline {
            break report;
        }
        tokio::time::sleep(backoff.pause()).await;
    };
    if let Some(namespace) = args.namespace_in(&cluster).filter(|_| !args.controller) {
        namespace::add_cluster_policies(&mut report, &cluster, namespace).await;
        match workloads::with_refused_pods(&cluster.client(), namespace).await {
            Ok(items) => report.items.extend(items),
            Err(error) => report.unknown.push(format!("the workloads whose Pods are refused: {}", explain(&error))),
        }
    }
    report.items.sort_by(|a, b| (a.trouble, &a.id).cmp(&(b.trouble, &b.id)));
    print(|out| if args.output == Output::Json { write_json(out, &report) } else { report.write(out) })?;
    Ok(ExitCode::from(u8::from(report.is_failing())))
}

async fn report_on_controller(client: &Client) -> anyhow::Result<Report> {
    let (installed_in, items) =
        controller::check_lease(client).await.map_err(explained).context("cannot read the controller's lease")?;
    let mut report = Report { resources: 1, items, ..Report::default() };
    if let Some(installed_in) = installed_in {
        report.items.extend(controller::check_webhook(client, &installed_in).await?);
        if !report.is_failing() {
            let checked = controller::check_recommended(client, &installed_in).await;
            report.items.extend(checked.map_err(explained).context("cannot list the recommended policies")?);
        }
    }
    report.ready = usize::from(!report.is_failing());
    Ok(report)
}

async fn report(cluster: &Cluster, args: &Args) -> anyhow::Result<Report> {
    let client = cluster.client();
    let namespace = args.namespace_in(cluster);
    let reported = KINDS.iter().filter(|kind| kind.role != Role::Support || OTHER_KINDS.contains(&kind.name));
    let mut kinds: Vec<_> = reported.map(Kind::resource).collect();
    if args.all_namespaces {
        kinds.extend(served_kinds(&client, &FORMATS).await.map_err(explained).context("cannot list CRDs")?);
    } else {
        kinds.retain(|kind| Files::default().namespaced(&kind.api_version, &kind.kind));
    }

    // These come first, so that a template which is made meanwhile does not seem to be gone.
    let inventories = inventories(&client).await;
    let mut report = Report::default();
    let mut by_uid = HashMap::new();
    for kind in &kinds {
        let all = match list(&client, kind, namespace).await {
            // The role `view` reads none of witgate's kinds, but it reads Events and workloads.
            Err(kube::Error::Api(status)) if status.is_forbidden() && !args.all_namespaces => {
                report.unknown.push(format!("the state of {}.{}: listing them is forbidden", kind.plural, kind.group));
                continue;
            }
            all => all.map_err(explained).with_context(|| format!("cannot list {}.{}", kind.plural, kind.group))?,
        };
        for mut stored in all {
            let name = stored.metadata.name.take().unwrap_or_default();
            let id = Id { kind: kind.kind.clone(), namespace: stored.metadata.namespace.take(), name };
            by_uid.insert(stored.metadata.uid.take(), id.clone());
            // Other products' kinds have that condition only where witgate writes their status and their CRD keeps them.
            if kind.group == GROUP || stored.status.conditions.iter().any(|condition| condition.type_ == "Ready") {
                report.add_status(&id, stored);
            }
        }
    }
    let events: Api<Event> =
        namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let ours = ListParams::default().fields("reportingComponent=witgate.dev/controller");
    let events = events.list(&ours).await.map_err(explained).context("cannot list Events")?.items;
    match inventories {
        Ok(inventories) => {
            let existing: HashSet<_> = by_uid.values().collect();
            let is_complete = report.unknown.is_empty();
            let was_listed = |id: &Id| is_complete && (args.all_namespaces || id.namespace.as_deref() == namespace);
            let is_deleted = |id: Id| was_listed(&id) && !existing.contains(&id);
            let kinds = FormatOptions::default().template_kinds();
            let found = leftovers(cluster, &inventories, namespace, |owner| kinds.id_of(owner).is_some_and(is_deleted));
            report.items.extend(found.await.into_iter().map(Item::of_leftover));
        }
        Err(cause) => {
            if args.all_namespaces {
                terminal::warn(format_args!("only the leftovers of the last hour are shown: {cause}"));
            }
            report.items.extend(events.iter().filter_map(Item::of_leftover_event));
        }
    }
    let (installed_in, of_controller) = match controller::check_lease(&client).await {
        // A tenant may not look into witgate's namespace.
        Err(kube::Error::Api(status)) if status.is_forbidden() && !args.all_namespaces => Default::default(),
        checked => checked.map_err(explained).context("cannot read the controller's lease")?,
    };
    report.add_events(events, &by_uid, installed_in.as_deref());
    report.items.extend(of_controller);
    if let Some(installed_in) = installed_in.filter(|_| args.all_namespaces) {
        match controller::check_webhook(&client, &installed_in).await {
            Ok(item) => report.items.extend(item),
            Err(unchecked) => terminal::warn(unchecked),
        }
    }
    Ok(report)
}

/// After an uninstall no webhook names witgate's namespace, and the inventories are still there.
async fn inventories(client: &Client) -> anyhow::Result<Vec<Inventory>> {
    let namespace = controller::namespace(client).await.map_err(explained)?;
    Ok(Inventory::load(client, namespace.as_deref().unwrap_or(USUAL_NAMESPACE)).await?)
}

/// witgate's namespace, or the usual one for a caller who cannot find out.
pub(super) async fn installed_in(client: &Client) -> String {
    controller::namespace(client).await.ok().flatten().unwrap_or_else(|| USUAL_NAMESPACE.to_owned())
}

fn explained(error: kube::Error) -> anyhow::Error {
    anyhow!(explain(&error))
}

async fn list(client: &Client, kind: &ApiResource, namespace: Option<&str>) -> kube::Result<Vec<StoredResource>> {
    let request = Request::new(DynamicObject::url_path(kind, namespace)).list(&ListParams::default());
    Ok(client.request::<ObjectList<StoredResource>>(request.map_err(kube::Error::BuildRequest)?).await?.items)
}

/// When anything but the status was last written.
fn last_written(metadata: &ObjectMeta) -> Option<Timestamp> {
    let writes = metadata.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    writes.filter_map(|entry| entry.time.as_ref()).chain(&metadata.creation_timestamp).map(|time| time.0).max()
}

impl Report {
    fn is_failing(&self) -> bool {
        self.items.iter().any(|item| item.trouble <= Trouble::Conflict)
    }

    fn add_status(&mut self, id: &Id, StoredResource { metadata, status }: StoredResource) {
        let Status { conditions, problems } = status;
        let is_overdue = last_written(&metadata).is_some_and(|time| Timestamp::now().duration_since(time) > UNREPORTED);
        let is_current = |ready: &Condition| ready.type_ == "Ready" && ready.observed_generation == metadata.generation;
        self.resources += 1;
        let mut add = |trouble, reason, message| self.items.push(Item::new(trouble, id.clone(), reason, message));
        match conditions.into_iter().find(is_current) {
            None if is_overdue => {
                let message = "the controller has not reported on it for minutes; its log says why";
                add(Trouble::Failing, "Unreported".to_owned(), message.to_owned());
            }
            None => add(Trouble::Pending, "Pending".to_owned(), "the controller has not reported on it".to_owned()),
            Some(ready) if ready.status == "True" => self.ready += 1,
            Some(Condition { reason, message, .. }) => {
                add(Trouble::of(&reason), reason.clone(), message);
                for problem in problems.into_iter().filter(|problem| problem.reason != reason) {
                    add(Trouble::of(&problem.reason), problem.reason, problem.message);
                }
            }
        }
    }

    /// Adds the latest Event of each kind of trouble, for each resource that still exists.
    fn add_events(&mut self, mut events: Vec<Event>, by_uid: &HashMap<Option<String>, Id>, installed_in: Option<&str>) {
        let time = |event: &Event| event.event_time.as_ref().map(|time| time.0).unwrap_or_default();
        events.retain(|event| Timestamp::now().duration_since(time(event)) < RECENT);
        events.sort_by_key(time);
        let mut latest = BTreeMap::new();
        for event in events {
            let when = time(&event);
            let about = event.involved_object;
            // A tenant can write Events, but only about its own namespace.
            let is_in_place = |id: &&Id| match (&id.namespace, about.namespace.as_deref()) {
                (None, Some(namespace)) => Some(namespace) == installed_in,
                _ => id.namespace == about.namespace,
            };
            let id = by_uid.get(&about.uid).filter(is_in_place);
            let (Some(id), Some(reason)) = (id, event.reason) else { continue };
            let trouble = match reason.as_str() {
                "Failed" => Trouble::Failing,
                "Slow" => Trouble::Slow,
                "Denied" => Trouble::Denying,
                "Warned" | "WouldDeny" => Trouble::Warning,
                _ => continue,
            };
            let message = format!("last at {when:.0}: {}", event.message.unwrap_or_default());
            latest.insert((id, trouble), Item::new(trouble, id.clone(), reason, message));
        }
        self.items.extend(latest.into_values());
    }

    fn write(&self, out: &mut impl Write) -> std::io::Result<()> {
        for group in self.items.chunk_by(|a, b| a.trouble == b.trouble) {
            let entry = |Item { id, reason, message, command, .. }: &Item| {
                (format!("{id}  {reason}"), [message].into_iter().chain(command).cloned().collect::<Vec<_>>())
            };
            write_section(out, group[0].trouble.heading(), group.iter().map(entry))?;
        }
        if let Some(applying) = &self.applying {
            namespace::write_applying(out, applying)?;
        }
        write_section(out, "Could not learn", self.unknown.iter().map(|what| (what.clone(), None)))?;
        writeln!(out, "{} of {} ready.", self.ready, self.resources)
    }
}

/// A heading, and each entry with its details below it. Without entries, nothing.
fn write_section(
    out: &mut impl Write,
    heading: &str,
    entries: impl ExactSizeIterator<Item = (String, impl IntoIterator<Item = String>)>,
) -> std::io::Result<()> {
    if entries.len() == 0 {
        return Ok(());
    }
    writeln!(out, "{heading}")?;
    for (entry, details) in entries {
        writeln!(out, "  {}", printable(&entry))?;
        details.into_iter().try_for_each(|line| writeln!(out, "    {}", printable(&line)))?;
    }
    writeln!(out)
}
