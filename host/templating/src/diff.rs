//! What the controller would do for a template, worked out with the caller's own credentials and no write.

use std::collections::HashMap;

use futures::{StreamExt, stream};
use kube::api::ListParams;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::model::Template;
use witgate_cluster::Cluster;
use witgate_evaluate::{Evaluator, LoadedTemplate};
use witgate_lookups::ClusterWorld;
use witgate_reconcile::{
    Desired, Digester, Endpoint, Fate, Grant, Inventory, ObjectKey, Preview, Previewer, Problem, Record, Verb, obsolete,
};

use crate::{context::account, definition::owner_of, feeds::as_subject, render::render, revision::SubjectKind};

const AT_ONCE: usize = 16;

/// One thing that would happen.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub template: String,
    /// Absent when the template as a whole is blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<ObjectKey>,
    /// Absent when the render is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<ObjectKey>,
    #[serde(flatten)]
    pub preview: Preview,
}

pub struct Differ {
    cluster: Cluster,
    evaluator: Evaluator,
    world: ClusterWorld,
    previewer: Previewer,
    inventories: Result<Vec<Inventory>, Problem>,
    /// The owner of each listed object.
    owners: HashMap<ObjectKey, String>,
}

impl Differ {
    /// `namespace` is witgate's own.
    pub async fn new(cluster: Cluster, evaluator: Evaluator, world: ClusterWorld, namespace: &str) -> Self {
        let inventories = Inventory::load(&cluster.client(), namespace).await;
        let mut owners = HashMap::new();
        for inventory in inventories.iter().flatten() {
            let records = inventory.subjects().into_iter().flat_map(|subject| inventory.records(&subject));
            owners.extend(records.map(|record| (record.key, inventory.owner().to_owned())));
        }
        Self { previewer: Previewer::new(cluster.clone()), cluster, evaluator, world, inventories, owners }
    }

    /// Why deletions cannot be shown, as for a tenant, who may not read inventories.
    pub fn blind_spot(&self) -> Option<&Problem> {
        self.inventories.as_ref().err()
    }

    pub async fn diff(&self, loaded: &LoadedTemplate) -> Vec<Difference> {
        let (template, owner) = (loaded.template(), owner_of(loaded.id()));
        let (client, mut subjects) = match self.subjects(template).await {
            Ok(found) => found,
            Err(problem) => {
                return vec![Difference { template: owner, subject: None, object: None, preview: problem.into() }];
            }
        };
        let inventory = self.inventories.iter().flatten().find(|inventory| inventory.owner() == owner);
        for subject in inventory.into_iter().flat_map(Inventory::subjects) {
            subjects.entry(subject).or_default();
        }
        let (client, owner) = (&client, &owner);
        let one = |(key, subject): (ObjectKey, Value)| async move {
            let records = inventory.map(|inventory| inventory.records(&key)).unwrap_or_default();
            let found = self.diff_subject(loaded, client, owner, &subject, &records).await;
            let difference =
                |(object, preview)| Difference { template: owner.clone(), subject: Some(key.clone()), object, preview };
            found.into_iter().map(difference).collect::<Vec<_>>()
        };
        stream::iter(subjects).map(one).buffered(AT_ONCE).concat().await
    }

    async fn subjects(
        &self,
        template: &Template,
    ) -> Result<(kube::Client, std::collections::BTreeMap<ObjectKey, Value>), Problem> {
        let (_, client) = account(&self.world, &template.principal()).await?;
        let kind = SubjectKind::of(&self.cluster, template).await?;
        let failed = |error| Problem::of_request(&error, Grant::new(&kind.resource, Grant::READ)).about("spec.forEach");
        let found: Vec<Value> = match &kind.own_namespace {
            Some(own) => Endpoint::new(client.clone(), &kind.resource, None, own)
                .get()
                .await
                .map_err(failed)?
                .into_iter()
                .collect(),
            None => {
                let reader = if kind.is_namespace() { self.cluster.client() } else { client.clone() };
                let resource = witgate_cluster::Resource { api: kind.resource.clone(), namespaced: true };
                let listed = resource.objects(reader, kind.namespace.as_deref()).list(&ListParams::default()).await;
                listed.map_err(failed)?.into_iter().map(|object| json!(object)).collect()
            }
        };
        let subjects = found.into_iter().map(|object| as_subject(object, &kind.resource));
        Ok((client, subjects.map(|subject| (ObjectKey::of(&subject), subject)).collect()))
    }

    /// `subject` is null if it no longer exists.
    async fn diff_subject(
        &self,
        loaded: &LoadedTemplate,
        client: &kube::Client,
        owner: &str,
        subject: &Value,
        records: &[Record],
    ) -> Vec<(Option<ObjectKey>, Preview)> {
        let upkeep = &loaded.template().upkeep;
        if !subject["metadata"]["deletionTimestamp"].is_null() {
            return Vec::new();
        }
        let key = ObjectKey::of(subject);
        let is_own_output =
            self.owners.get(&key).is_some_and(|own| own == owner) && records.iter().all(|own| own.key != key);
        let desired = match loaded.selects(subject) && !is_own_output {
            true => render(&self.evaluator, &self.world, loaded, subject, upkeep, &Digester::default()).await,
            false => Ok(Vec::new()),
        };
        let desired: Vec<Desired> = match desired {
            Ok(desired) => desired,
            Err((problem, _)) => return vec![(None, problem.into())],
        };
        let mut found = Vec::new();
        for desired in &desired {
            let record = records.iter().find(|record| record.key == desired.key);
            let preview = match self.owners.get(&desired.key).filter(|other| *other != owner && record.is_none()) {
                Some(other) => Some(Preview::plain(Verb::Blocked, format!("{other} already generates it"))),
                None => self.previewer.preview(client, owner, upkeep, desired, record).await,
            };
            found.extend(preview.map(|preview| (Some(desired.key.clone()), preview)));
        }
        let cause = match subject {
            Value::Null => "its subject is gone",
            _ if !loaded.selects(subject) => "its subject is no longer selected",
            _ => "it is no longer generated",
        };
        for (record, fate) in obsolete(records, &desired, upkeep) {
            let preview = match fate {
                Fate::Delete => Preview::plain(Verb::Delete, cause.to_owned()),
                Fate::Orphan => Preview::plain(Verb::Release, format!("{cause}, and spec.deletionPolicy is Orphan")),
                Fate::Protect => {
                    Preview::plain(Verb::Release, format!("{cause}, and spec.allowDeletionOf lacks its kind"))
                }
            };
            found.push((Some(record.key.clone()), preview));
        }
        found
    }
}
