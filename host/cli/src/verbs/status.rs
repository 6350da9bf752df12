//! `witgate status`: what is failing, in conflict, left over, paused, slow or denying.
//!
//! It reads statuses, Events, inventories and the lease with the caller's own rights, so it also works while every
//! replica is down. With `-A` it also has the API server call the webhook.

mod leftovers;
mod webhook;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::Write,
    process::ExitCode,
};

use anyhow::{Context, anyhow};
use k8s_openapi::{
    api::{admissionregistration::v1::ValidatingWebhookConfiguration, coordination::v1::Lease, core::v1::Event},
    apimachinery::pkg::apis::meta::v1::Condition,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, Client, Resource, ResourceExt,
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
use witgate_cluster::{Cluster, ConnectOptions, explain};
use witgate_controller::format::served_kinds;
use witgate_evaluate::Files;

use crate::{
    formats::FORMATS,
    output::{Output, print, write_json},
    terminal::{self, printable},
};

/// As long as an API server keeps Events by default.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// Twice the lease's duration, which leaves room for clocks that differ.
const LEASE_ABANDONED: SignedDuration = SignedDuration::from_secs(30);
/// A controller that works has reported on a change long before this.
const UNREPORTED: SignedDuration = SignedDuration::from_secs(120);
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
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    connect: ConnectOptions,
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
}

#[derive(Default, Serialize)]
struct Report {
    resources: usize,
    ready: usize,
    items: Vec<Item>,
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
    let mut report =
        if args.controller { report_on_controller(&cluster.client()).await? } else { report(&cluster, &args).await? };
    report.items.sort_by(|a, b| (a.trouble, &a.id).cmp(&(b.trouble, &b.id)));
    print(|out| if args.output == Output::Json { write_json(out, &report) } else { report.write(out) })?;
    Ok(ExitCode::from(u8::from(report.is_failing())))
}

async fn report_on_controller(client: &Client) -> anyhow::Result<Report> {
    let (installed_in, items) =
        check_controller(client).await.map_err(explained).context("cannot read the controller's lease")?;
    let mut report = Report { resources: 1, ready: 0, items };
    if let Some(installed_in) = installed_in {
        report.items.extend(webhook::check(client, &installed_in).await?);
    }
    report.ready = usize::from(!report.is_failing());
    Ok(report)
}

async fn report(cluster: &Cluster, args: &Args) -> anyhow::Result<Report> {
    let client = cluster.client();
    let chosen = args.namespace.as_deref().unwrap_or(cluster.default_namespace());
    let namespace = (!args.all_namespaces).then_some(chosen);
    let reported = KINDS.iter().filter(|kind| kind.role != Role::Support || OTHER_KINDS.contains(&kind.name));
    let mut kinds: Vec<_> = reported.map(Kind::resource).collect();
    if args.all_namespaces {
        kinds.extend(served_kinds(&client, &FORMATS).await.map_err(explained).context("cannot list CRDs")?);
    } else {
        kinds.retain(|kind| Files::default().namespaced(&kind.api_version, &kind.kind));
    }

    // These come first, so that a template which is made meanwhile does not seem to be gone.
    let inventories = leftovers::inventories(&client).await;
    let mut report = Report::default();
    let mut by_uid = HashMap::new();
    for kind in &kinds {
        for StoredResource { metadata, status } in list(&client, kind, namespace).await? {
            let is_overdue =
                last_written(&metadata).is_some_and(|time| Timestamp::now().duration_since(time) > UNREPORTED);
            let name = metadata.name.unwrap_or_default();
            let id = Id { kind: kind.kind.clone(), namespace: metadata.namespace, name };
            // Other products' kinds have that condition only where witgate writes their status and their CRD keeps them.
            if kind.group == GROUP || status.conditions.iter().any(|condition| condition.type_ == "Ready") {
                report.add_status(&id, metadata.generation, is_overdue, status);
            }
            by_uid.insert(metadata.uid, id);
        }
    }
    let events: Api<Event> =
        namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let ours = ListParams::default().fields("reportingComponent=witgate.dev/controller");
    let events = events.list(&ours).await.map_err(explained).context("cannot list Events")?.items;
    report.items.extend(match inventories {
        Ok(inventories) => {
            let existing: HashSet<_> = by_uid.values().collect();
            let was_listed = |id: &Id| args.all_namespaces || id.namespace.as_deref() == namespace;
            let is_deleted = |id: &Id| was_listed(id) && !existing.contains(id);
            leftovers::from_inventories(cluster, &inventories, namespace, is_deleted).await
        }
        Err(cause) => {
            if args.all_namespaces {
                terminal::warn(format_args!("only the leftovers of the last hour are shown: {cause}"));
            }
            leftovers::from_events(&events)
        }
    });
    let (installed_in, of_controller) = match check_controller(&client).await {
        // A tenant may not look into witgate's namespace.
        Err(kube::Error::Api(status)) if status.is_forbidden() && !args.all_namespaces => Default::default(),
        checked => checked.map_err(explained).context("cannot read the controller's lease")?,
    };
    report.add_events(events, &by_uid, installed_in.as_deref());
    report.items.extend(of_controller);
    if let Some(installed_in) = installed_in.filter(|_| args.all_namespaces) {
        match webhook::check(&client, &installed_in).await {
            Ok(item) => report.items.extend(item),
            Err(unchecked) => terminal::warn(unchecked),
        }
    }
    Ok(report)
}

fn explained(error: kube::Error) -> anyhow::Error {
    anyhow!(explain(&error))
}

async fn list(client: &Client, kind: &ApiResource, namespace: Option<&str>) -> anyhow::Result<Vec<StoredResource>> {
    let request = Request::new(DynamicObject::url_path(kind, namespace)).list(&ListParams::default())?;
    let list = client.request::<ObjectList<StoredResource>>(request).await.map_err(explained);
    Ok(list.with_context(|| format!("cannot list {}.{}", kind.plural, kind.group))?.items)
}

/// When anything but the status was last written.
fn last_written(metadata: &ObjectMeta) -> Option<Timestamp> {
    let writes = metadata.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    writes.filter_map(|entry| entry.time.as_ref()).chain(&metadata.creation_timestamp).map(|time| time.0).max()
}

/// Anyone can have a Lease of witgate's name, so the chart's webhook says which namespace counts.
async fn witgate_namespace(client: &Client) -> kube::Result<Option<String>> {
    let guard = Api::<ValidatingWebhookConfiguration>::all(client.clone()).get_opt("witgate-guard").await?;
    Ok(guard.and_then(|guard| Some(guard.webhooks?.pop()?.client_config.service?.namespace)))
}

/// Checks that the controller works, since statuses go stale without it. Also returns witgate's namespace.
async fn check_controller(client: &Client) -> kube::Result<(Option<String>, Vec<Item>)> {
    let namespace = witgate_namespace(client).await?;
    let lease = match &namespace {
        Some(namespace) => Api::<Lease>::namespaced(client.clone(), namespace).get_opt("witgate").await?,
        None => None,
    };
    let lease = lease.unwrap_or_default();
    let is_held = lease.spec.as_ref().is_some_and(|spec| {
        let since = spec.renew_time.as_ref().map(|time| Timestamp::now().duration_since(time.0));
        spec.holder_identity.is_some() && since.is_some_and(|since| since < LEASE_ABANDONED)
    });
    let item = |trouble, reason, message: &str| Item::of_controller(trouble, namespace.as_deref(), reason, message);
    let problem = if is_held {
        lease.annotations().get(witgate_api::LEASE_PROBLEM).map(|problem| item(Trouble::Failing, "Degraded", problem))
    } else {
        let message = "no replica holds the lease, so nothing is repaired and every status may be stale";
        Some(item(Trouble::Failing, "NoLeader", message))
    };
    let narrowed = lease.annotations().get(witgate_api::LEASE_NARROWED).into_iter().flat_map(|text| text.lines());
    let items =
        problem.into_iter().chain(narrowed.map(|line| item(Trouble::Narrowed, "WebhookNarrowed", line))).collect();
    Ok((namespace, items))
}

impl Report {
    fn is_failing(&self) -> bool {
        self.items.iter().any(|item| item.trouble <= Trouble::Conflict)
    }

    fn add_status(
        &mut self,
        id: &Id,
        generation: Option<i64>,
        is_overdue: bool,
        Status { conditions, problems }: Status,
    ) {
        self.resources += 1;
        let mut add = |trouble, reason, message| self.items.push(Item::new(trouble, id.clone(), reason, message));
        match conditions.into_iter().find(|ready| ready.type_ == "Ready" && ready.observed_generation == generation) {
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
            writeln!(out, "{}", group[0].trouble.heading())?;
            for Item { id, reason, message, command, .. } in group {
                writeln!(out, "  {id}  {}\n    {}", printable(reason), printable(message))?;
                if let Some(command) = command {
                    writeln!(out, "    {}", printable(command))?;
                }
            }
            writeln!(out)?;
        }
        writeln!(out, "{} of {} ready.", self.ready, self.resources)
    }
}
