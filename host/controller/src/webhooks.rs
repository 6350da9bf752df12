//! The chart's webhook configurations, as the API server has them. `rules` derives what each entry should be sent,
//! `writer` writes that, and `sync` checks that the API server has it. `narrowing` finds what others have added.
//! `rollout` says where a policy that may deny does not.

mod narrowing;
mod rollout;
mod rules;
mod sync;
mod writer;

use std::{collections::BTreeMap, pin::pin};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use kube::{Resource, ResourceExt, api::ApiResource};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_cluster::{
    Change, Cluster,
    tasks::{self, Task},
};
use witgate_evaluate::Lane;
use witgate_semantics::kubernetes::{items, text};
use witgate_webhook::Admitter;

use crate::{Services, admission::Coverage, certificate::Authorities, gate::passwords, publish};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Configuration {
    mutating: bool,
    name: &'static str,
}

impl Configuration {
    /// The first two enforce policies, and are what the emergency command deletes.
    const ALL: [Self; 4] = [
        Self { mutating: false, name: "witgate" },
        Self { mutating: true, name: "witgate" },
        Self { mutating: false, name: "witgate-guard" },
        Self { mutating: true, name: "witgate-decisions" },
    ];

    fn enforces(self) -> bool {
        self.name == "witgate"
    }

    fn resource(self) -> ApiResource {
        if self.mutating {
            ApiResource::erase::<MutatingWebhookConfiguration>(&())
        } else {
            ApiResource::erase::<ValidatingWebhookConfiguration>(&())
        }
    }
}

/// The configurations that exist.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Configurations(BTreeMap<Configuration, Value>);

impl Configurations {
    pub(crate) fn passwords(&self) -> impl Iterator<Item = &str> {
        let paths =
            self.0.values().flat_map(entries).filter_map(|entry| entry["clientConfig"]["service"]["path"].as_str());
        paths.filter_map(|path| Some(passwords::split(path)?.0))
    }

    /// What each entry trusts.
    pub(crate) fn bundles(&self) -> impl Iterator<Item = Authorities> {
        self.0.values().flat_map(entries).map(|entry| {
            let bundle = text(&entry["clientConfig"]["caBundle"]);
            Authorities::parse(&BASE64_STANDARD.decode(bundle).unwrap_or_default())
        })
    }
}

fn entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    items(&configuration["webhooks"])
}

/// Keeps `stored` current for ever, from `None` until both kinds are listed.
pub(crate) async fn follow(cluster: Cluster, stored: watch::Sender<Option<Configurations>>) {
    let validating = changes::<ValidatingWebhookConfiguration>(&cluster).map(|change| (false, change));
    let mutating = changes::<MutatingWebhookConfiguration>(&cluster).map(|change| (true, change));
    let mut changes = pin!(stream::select(validating, mutating));
    let mut current = Configurations::default();
    let mut listed = [false; 2];
    while let Some((mutating, change)) = changes.next().await {
        let ours =
            |name: &str| Configuration::ALL.into_iter().find(|ours| ours.mutating == mutating && ours.name == name);
        match change {
            Change::Put((name, object)) => current.0.extend(ours(&name).map(|configuration| (configuration, object))),
            Change::Delete(key) => current.0.retain(|configuration, _| Some(*configuration) != ours(&key.name)),
            Change::Unreadable { metadata, cause } => tracing::warn!(metadata.name, cause, "cannot read a webhook"),
            Change::Synced => listed[usize::from(mutating)] = true,
        }
        if listed == [true; 2] {
            publish(&stored, Some(current.clone()));
        }
    }
}

fn changes<K>(cluster: &Cluster) -> impl Stream<Item = Change<(String, Value)>> + use<K>
where
    K: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + 'static,
{
    cluster.watch::<K>().map(|change| change.map(|object| (object.name_any(), json!(object))))
}

pub(crate) fn start(services: &Services, admitter: &Admitter, coverage: watch::Sender<Coverage>) -> [Task; 2] {
    let (to_write, rules) = watch::channel(None);
    let (write_problem, problem) = watch::channel(None);
    let write = writer::run(services.clone(), rules, write_problem);
    let (sets, namespaces) = (admitter.subscribe(), rollout::Namespaces::default());
    let sync = sync::RuleSync { services: services.clone(), sets, namespaces, to_write, problem, coverage };
    [tasks::spawn("writing the webhook rules", write), tasks::spawn("deriving the webhook rules", sync.run())]
}

fn route_of(mutating: bool, lane: Lane) -> String {
    format!("/{}/{}", if mutating { "mutate" } else { "validate" }, lane.path())
}

/// The entry that calls a `deny` lane in place of that lane's own entry, and fails open.
fn rollout_route_of(mutating: bool, lane: Lane) -> String {
    route_of(mutating, lane).replace("-deny", "-rollout")
}

/// The path that the entry with this route calls.
fn path_of(route: &str) -> String {
    route.replace("-rollout", "-deny")
}

/// An entry's name says what it calls: `tenant-deny.validate.witgate.dev` calls `/validate/tenant-deny`.
fn route(entry: &Value) -> String {
    text(&entry["name"]).trim_end_matches(".witgate.dev").rsplit('.').flat_map(|segment| ["/", segment]).collect()
}
