//! Reads and keeps the CRDs of Gatekeeper's kinds.

use std::{collections::HashMap, sync::Arc};

use kube::api::ApiResource;
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_cluster::{Account, tasks};
use witgate_controller::format::stored_version;
use witgate_reconcile::{
    Keeper, KeeperState, Problem,
    definitions::{kept, offer},
};
use witgate_semantics::{kubernetes::items, objects::text};

use crate::{
    Controller,
    kinds::{KINDS, TEMPLATE},
    translate::{CONSTRAINTS_GROUP, ConstraintTemplate},
};

/// Names the revision of a template that a CRD was made from.
const REVISION: &str = "witgate.dev/template-revision";
/// Marks a CRD whose owners may not be changed, so that a restart does not try again.
const OWNERS_FIXED: &str = "witgate.dev/owners-fixed";
/// The words of the admission plugin OwnerReferencesPermissionEnforcement.
const OWNERS_REFUSED: &str = "cannot set an ownerRef";

/// A kind of Gatekeeper's that the API server serves.
#[derive(Debug, PartialEq)]
pub(crate) struct ServedKind {
    /// In its stored version.
    pub(crate) resource: ApiResource,
    pub(crate) generation: Option<i64>,
    pub(crate) template_revision: Option<String>,
    /// None where status cannot be written.
    pub(crate) status_schema: Option<Value>,
}

impl ServedKind {
    pub(crate) fn of(crd: &Value) -> Option<Self> {
        let (resource, version) =
            stored_version(crd).filter(|(resource, _)| resource.group.ends_with(crate::DOMAIN))?;
        let revision = crd["metadata"]["annotations"][REVISION].as_str().map(str::to_owned);
        let status = version.pointer("/schema/openAPIV3Schema/properties/status");
        Some(Self {
            resource,
            generation: crd["metadata"]["generation"].as_i64(),
            template_revision: revision.filter(|_| crd["metadata"]["deletionTimestamp"].is_null()),
            status_schema: status.filter(|_| version["subresources"]["status"].is_object()).cloned(),
        })
    }

    pub(crate) fn name(&self) -> String {
        format!("{}.{}", self.resource.plural, self.resource.group)
    }
}

pub(crate) fn name_for(template: &str) -> String {
    format!("{template}.{CONSTRAINTS_GROUP}")
}

pub(crate) fn revision_of(stored_template: &Value, generation: i64) -> String {
    format!("{}/{generation}", text(stored_template, "/metadata/uid"))
}

/// The template owns its CRD, so deleting it takes its Constraints along, as under Gatekeeper.
pub(crate) fn of_template(template: &ConstraintTemplate, stored: &Value, generation: i64) -> Value {
    let mut crd = template.crd();
    let ApiResource { api_version, kind, .. } = TEMPLATE.row.resource();
    let uid = &stored["metadata"]["uid"];
    crd["metadata"]["ownerReferences"] =
        json!([{"apiVersion": api_version, "kind": kind, "name": template.name, "uid": uid, "controller": true}]);
    crd["metadata"]["annotations"] = json!({REVISION: revision_of(stored, generation)});
    crd
}

/// A template's CRD as it should be.
#[derive(Clone)]
struct DesiredCrd {
    crd: Arc<Value>,
    /// The API server has refused a change of its owners.
    are_owners_fixed: bool,
}

impl DesiredCrd {
    /// Under the admission plugin OwnerReferencesPermissionEnforcement, only those who may delete an object may change
    /// its owners, and the controller may delete no CRD. So a reference to the template stays as Gatekeeper wrote it.
    fn fields(&self, live: Option<&Value>) -> Option<Value> {
        let mut crd = Value::clone(&self.crd);
        let Some(live) = live else { return Some(crd) };
        let template = &self.crd["metadata"]["ownerReferences"][0]["uid"];
        let are_fixed = self.are_owners_fixed || live["metadata"]["annotations"][OWNERS_FIXED].is_string();
        let is_kept = |owner: &&Value| are_fixed || owner["uid"] == *template;
        let owners: Vec<_> = items(&live["metadata"]["ownerReferences"]).filter(is_kept).collect();
        if are_fixed {
            crd["metadata"]["annotations"][OWNERS_FIXED] = json!("true");
        }
        if are_fixed || !owners.is_empty() {
            crd["metadata"]["ownerReferences"] = json!(owners);
        }
        // A CRD that is being deleted is created again once it is gone.
        live["metadata"]["deletionTimestamp"].is_null().then_some(crd)
    }
}

/// Exists only while this replica may write. Dropping it leaves every CRD as it is.
pub(crate) struct CrdKeepers {
    _fixed: Vec<Keeper>,
    generated: HashMap<String, (watch::Sender<DesiredCrd>, Keeper, tasks::Task)>,
}

impl CrdKeepers {
    pub(crate) fn new(account: &Account) -> Self {
        let fixed = KINDS.iter().map(|kind| offer(account, kind.row.crd_name(), kind.definition()));
        Self { _fixed: fixed.collect(), generated: HashMap::new() }
    }

    /// The keys of `wanted` are the names of the templates.
    pub(crate) fn keep(&mut self, wanted: HashMap<&str, &Arc<Value>>, controller: &Arc<Controller>) {
        let account = controller.services.cluster.account();
        self.generated.retain(|name, _| wanted.contains_key(name.as_str()));
        for (name, crd) in wanted {
            if let Some((input, ..)) = self.generated.get(name) {
                input.send_if_modified(|old| !Arc::ptr_eq(&std::mem::replace(&mut old.crd, crd.clone()), crd));
                continue;
            }
            let (input, output) = watch::channel(DesiredCrd { crd: crd.clone(), are_owners_fixed: false });
            let keeper = Keeper::spawn(account, kept(name_for(name)), output, DesiredCrd::fields);
            let follow = follow_keeper(name_for(name), keeper.state(), input.clone(), controller.clone());
            let task = tasks::spawn("the CRD of a ConstraintTemplate", follow);
            self.generated.insert(name.to_owned(), (input, keeper, task));
        }
    }

    /// Why a template's CRD is not in place, if that is known.
    pub(crate) fn problem(&self, template: &str) -> Option<Problem> {
        let state = self.generated.get(template)?.1.state().borrow().clone();
        if let KeeperState::Failed(problem) = state { Some(problem) } else { None }
    }
}

/// Wakes the control loop when the state of a CRD changes, and records a refusal to change its owners.
async fn follow_keeper(
    crd: String,
    mut state: watch::Receiver<KeeperState>,
    desired: watch::Sender<DesiredCrd>,
    controller: Arc<Controller>,
) {
    while state.changed().await.is_ok() {
        let is_refused =
            matches!(&*state.borrow(), KeeperState::Failed(problem) if problem.to_string().contains(OWNERS_REFUSED));
        if is_refused && desired.send_if_modified(|old| !std::mem::replace(&mut old.are_owners_fixed, true)) {
            tracing::warn!(crd, "may not make a template its CRD's owner; delete the two together");
        } else {
            controller.wake.notify_one();
        }
    }
    // The keeper is being dropped, and this task with it.
    std::future::pending().await
}
