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

use crate::{OPERATOR, config::KINDS};

pub(crate) struct Presence {
    /// What shows that the operator is or was installed. It outlasts the operator's Pods, so stopping those for a
    /// while hands nothing over.
    sign: Option<String>,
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
        let name = crd["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        Self { name, is_established: definitions::is_established(crd), is_foreign: !definitions::is_ours_alone(crd) }
    }
}

fn bindings() -> ApiResource {
    ApiResource::erase::<ClusterRoleBinding>(&())
}

impl Presence {
    fn new(definitions: &[Definition], bindings: impl Iterator<Item = String>) -> Self {
        let binding = bindings.filter(|name| name.starts_with(OPERATOR)).min();
        let foreign = definitions.iter().find(|crd| crd.is_foreign).map(|crd| format!("the CRD {}", crd.name));
        Self {
            sign: binding.map(|name| format!("the ClusterRoleBinding {name}")).or(foreign),
            is_served: definitions.iter().filter(|crd| crd.is_established).count() == KINDS.len(),
        }
    }

    pub(crate) async fn read(client: &Client) -> Result<Self, ReadError> {
        let mut found = Vec::new();
        for kind in &KINDS {
            let named = ListParams::default().fields(&format!("metadata.name={}", kind.row.crd_name()));
            found
                .extend(installation::list(client, &definitions::resource(), &named).await?.iter().map(Definition::of));
        }
        let bindings = installation::list(client, &bindings(), &ListParams::default()).await?;
        Ok(Self::new(&found, bindings.iter().filter_map(|own| own["metadata"]["name"].as_str().map(str::to_owned))))
    }

    /// The mode, and why it is not to own, unless that was `chosen`.
    pub(crate) fn mode(&self, chosen: Option<Mode>) -> (Mode, Option<String>) {
        let (None, Some(sign)) = (chosen, &self.sign) else { return (chosen.unwrap_or(Mode::Own), None) };
        let why =
            format!("{OPERATOR} is installed (see {sign}), so witgate only observes its kinds until nco.mode is own");
        (Mode::Observe, Some(format!("{why}; `witgate migrate check` gives the next step")))
    }
}

/// Follows what a [`Presence`] is made from.
pub(crate) struct Signs {
    definitions: [Watch<Definition>; 3],
    bindings: Watch<()>,
}

impl Signs {
    pub(crate) fn watch(account: &Account, wake: &Arc<Notify>) -> Self {
        let definitions = KINDS.each_ref().map(|kind| {
            let target = Target::new(&definitions::resource(), None);
            let (project, wake) = (|json: &str| Definition::of(&json.parse().unwrap_or_default()), wake.clone());
            Watch::spawn_for_one(account, target, &kind.row.crd_name(), project, move |_| wake.notify_one())
        });
        let (target, wake) = (Target { metadata_only: true, ..Target::new(&bindings(), None) }, wake.clone());
        Self { definitions, bindings: Watch::spawn(account, target, |_| (), move |_| wake.notify_one()) }
    }

    /// Nothing while any of it is not known.
    pub(crate) fn read(&self) -> Option<Presence> {
        let mut states = self.definitions.iter().map(Watch::state).chain([self.bindings.state()]);
        states.all(|state| state == Some(Ok(()))).then(|| {
            let definitions: Vec<_> = self.definitions.iter().flat_map(Watch::values).collect();
            Presence::new(&definitions, self.bindings.keys().into_iter().map(|key| key.name))
        })
    }
}
