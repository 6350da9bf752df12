//! Finds out whether the operator itself is installed, and serves its kinds in the mode that follows.

use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::{
    Client,
    api::{ApiResource, ListParams},
};
use serde_json::Value;
use tokio::sync::Notify;
use witgate_cluster::{Target, Watch, tasks::while_leading};
use witgate_controller::{
    Services,
    format::{FormatController, Mode},
    installation::{self, ReadError},
};
use witgate_reconcile::definitions;
use witgate_semantics::kubernetes::text;
use witgate_webhook::Route;

use crate::{
    OPERATOR,
    config::{KINDS, Kind},
    guard,
};

pub(crate) struct OperatorInstallation {
    /// The object that shows that the operator is or was installed. It outlasts the operator's Pods, so stopping those for a
    /// while hands nothing over.
    found: Option<String>,
    /// Whether the API server serves all of the kinds.
    is_served: bool,
}

#[derive(Clone, PartialEq)]
struct Definition {
    name: String,
    is_established: bool,
    is_foreign: bool,
}

impl Definition {
    fn of(crd: &Value) -> Self {
        let name = text(&crd["metadata"]["name"]).to_owned();
        Self { name, is_established: definitions::is_established(crd), is_foreign: !definitions::is_ours_alone(crd) }
    }
}

fn bindings() -> ApiResource {
    ApiResource::erase::<ClusterRoleBinding>(&())
}

impl OperatorInstallation {
    fn new(definitions: &[Definition], bindings: impl Iterator<Item = String>) -> Self {
        let binding = bindings.filter(|name| name.starts_with(OPERATOR)).min();
        let foreign = definitions.iter().find(|crd| crd.is_foreign).map(|crd| format!("the CRD {}", crd.name));
        Self {
            found: binding.map(|name| format!("the ClusterRoleBinding {name}")).or(foreign),
            is_served: definitions.iter().filter(|crd| crd.is_established).count() == KINDS.len(),
        }
    }

    pub(crate) async fn read(client: &Client) -> Result<Self, ReadError> {
        let mut crds = Vec::new();
        for kind in &KINDS {
            let named = ListParams::default().fields(&format!("metadata.name={}", kind.row.crd_name()));
            crds.extend(installation::list(client, &definitions::resource(), &named).await?.iter().map(Definition::of));
        }
        let bindings = installation::list(client, &bindings(), &ListParams::default()).await?;
        Ok(Self::new(&crds, bindings.iter().map(|binding| text(&binding["metadata"]["name"]).to_owned())))
    }

    /// The mode, and a warning if the installation makes witgate only observe.
    pub(crate) fn mode(&self, chosen: Option<Mode>) -> (Mode, Option<String>) {
        let (None, Some(found)) = (chosen, &self.found) else { return (chosen.unwrap_or(Mode::Own), None) };
        let why =
            format!("{OPERATOR} is installed (see {found}), so witgate only observes its kinds until nco.mode is own");
        (Mode::Observe, Some(format!("{why}; `witgate migrate check` gives the next step")))
    }
}

pub(crate) struct Controller {
    pub(crate) services: Services,
    pub(crate) chosen: Option<Mode>,
}

impl FormatController for Controller {
    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            while self.chosen != Some(Mode::Off) {
                while_leading(&self.services.leader, self.lead()).await;
                self.set_served(false);
                guard::set_mode(&self.services, None);
            }
            std::future::pending().await
        })
    }

    fn routes(self: Arc<Self>) -> Vec<Arc<dyn Route>> {
        guard::routes(&self.services)
    }
}

impl Controller {
    async fn lead(&self) {
        let services = &self.services;
        let account = services.cluster.account();
        let wake = Arc::new(Notify::new());
        let crds = KINDS.each_ref().map(|kind| {
            let target = Target::new(&definitions::resource(), None);
            let project = |json: &str| Definition::of(&json.parse().unwrap_or_default());
            let wake = wake.clone();
            Watch::spawn_for_one(account, target, &kind.row.crd_name(), project, move |_| wake.notify_one())
        });
        let target = Target { metadata_only: true, ..Target::new(&bindings(), None) };
        let notify = wake.clone();
        let bindings = Watch::spawn(account, target, |_| (), move |_| notify.notify_one());
        let mut current = None;
        let mut keepers = Vec::new();
        loop {
            wake.notified().await;
            // While a watch fails, the last decision stands.
            if crds.iter().map(Watch::state).chain([bindings.state()]).any(|state| state != Some(Ok(()))) {
                continue;
            }
            let found: Vec<_> = crds.iter().flat_map(Watch::values).collect();
            let installation = OperatorInstallation::new(&found, bindings.keys().into_iter().map(|key| key.name));
            let (mode, warning) = installation.mode(self.chosen);
            if current.replace(mode) != Some(mode) {
                keepers.clear();
                guard::set_mode(services, Some(mode));
                if mode == Mode::Own {
                    for kind in &KINDS {
                        keepers.push(definitions::offer(account, kind.row.crd_name(), kind.definition()));
                    }
                }
                match warning {
                    Some(note) => services.events.warn_of_installation(&services.namespace, "NcoFound", note),
                    None => tracing::info!(mode = mode.name(), "serving {OPERATOR}'s kinds"),
                }
            }
            self.set_served(mode == Mode::Own && installation.is_served);
        }
    }

    fn set_served(&self, is_served: bool) {
        self.services.served_template_kinds.send_if_modified(|served| {
            let before = served.len();
            served.retain(|name| Kind::named(name).is_none());
            if is_served {
                served.extend(KINDS.iter().map(|kind| kind.row.name));
            }
            served.len() != before
        });
    }
}
