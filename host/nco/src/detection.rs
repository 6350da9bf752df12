//! Whether the operator itself is installed, and the mode that follows.

use std::sync::Arc;

use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::{
    Client,
    api::{ApiResource, ListParams},
};
use serde_json::Value;
use tokio::sync::Notify;
use witgate_cluster::{Account, Target, Watch};
use witgate_controller::{
    format::Mode,
    installation::{self, ReadError},
};
use witgate_reconcile::definitions;
use witgate_semantics::kubernetes::text;

use crate::{OPERATOR, config::KINDS};

pub(crate) struct OperatorInstallation {
    /// The object that shows that the operator is or was installed. It outlasts the operator's Pods, so stopping those for a
    /// while hands nothing over.
    found: Option<String>,
    /// Whether the API server serves all of the kinds.
    pub(crate) is_served: bool,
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

/// Watches the objects that an [`OperatorInstallation`] is made from.
pub(crate) struct InstallationWatch {
    definitions: [Watch<Definition>; 3],
    bindings: Watch<()>,
}

impl InstallationWatch {
    pub(crate) fn watch(account: &Account, wake: &Arc<Notify>) -> Self {
        let definitions = KINDS.each_ref().map(|kind| {
            let target = Target::new(&definitions::resource(), None);
            let project = |json: &str| Definition::of(&json.parse().unwrap_or_default());
            let wake = wake.clone();
            Watch::spawn_for_one(account, target, &kind.row.crd_name(), project, move |_| wake.notify_one())
        });
        let target = Target { metadata_only: true, ..Target::new(&bindings(), None) };
        let wake = wake.clone();
        Self { definitions, bindings: Watch::spawn(account, target, |_| (), move |_| wake.notify_one()) }
    }

    /// None while any of the watches has no current list.
    pub(crate) fn read(&self) -> Option<OperatorInstallation> {
        let mut states = self.definitions.iter().map(Watch::state).chain([self.bindings.state()]);
        states.all(|state| state == Some(Ok(()))).then(|| {
            let definitions: Vec<_> = self.definitions.iter().flat_map(Watch::values).collect();
            OperatorInstallation::new(&definitions, self.bindings.keys().into_iter().map(|key| key.name))
        })
    }
}
