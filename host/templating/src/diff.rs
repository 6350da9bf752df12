//! What the controller would do for a template, worked out with the caller's own credentials and no write.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use kube::{Api, api::ListParams};
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Source, Template},
    resources::{ActiveTemplate, ClusterWasmTemplate, ModuleRevision, WasmTemplate},
};
use witgate_cluster::Cluster;
use witgate_compat::nco::{Settings, reword};
use witgate_evaluate::{Code, Evaluator, LoadedTemplate};
use witgate_lookups::ClusterWorld;
use witgate_modules::{ModuleError, Store, oci::pull_as_user};
use witgate_reconcile::{
    Desired, Digest, Digester, Endpoint, Fate, Grant, Inventory, ObjectKey, Preview, Previewer, Problem, Reason,
    Record, Verb, obsolete,
};

use crate::{
    config::{Config, is_held},
    context::account,
    definition::{Definition, owner_of, to_model},
    feeds::as_subject,
    render::render,
    revision::{SubjectKind, load_problem, module_problem},
};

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

impl Difference {
    pub fn blocked(id: &Id, problem: Problem) -> Vec<Self> {
        vec![Self::new(id, None, None, problem.into())]
    }

    fn new(id: &Id, subject: Option<ObjectKey>, object: Option<ObjectKey>, preview: Preview) -> Self {
        let why = preview.why.as_deref().map(|why| reword(&id.kind, why));
        Self { template: owner_of(id), subject, object, preview: Preview { why, ..preview } }
    }
}

/// What would happen for one subject, if it were the only one.
#[derive(Default)]
struct Findings {
    /// Each with its object, and that as it may be shown.
    previews: Vec<(Option<(ObjectKey, ObjectKey)>, Preview)>,
    /// The form in which it wants each object, and whether it holds that object.
    wishes: HashMap<ObjectKey, (Digest, bool)>,
}

/// Shows an object that subjects share once, for its holder if it has one, and no removal of one that passes on.
fn merge(id: &Id, all: &[(ObjectKey, Findings)]) -> Vec<Difference> {
    let mut speakers = HashMap::new();
    for (subject, findings) in all {
        for (object, (digest, is_held)) in &findings.wishes {
            if *is_held || !speakers.contains_key(&(object, digest)) {
                speakers.insert((object, digest), subject);
            }
        }
    }
    let wanted: HashSet<_> = speakers.keys().map(|(object, _)| *object).collect();
    let mut differences = Vec::new();
    for (subject, Findings { previews, wishes }) in all {
        let is_shown = |object: &ObjectKey| match wishes.get(object) {
            Some((digest, _)) => speakers.get(&(object, digest)) == Some(&subject),
            None => !wanted.contains(object),
        };
        for (object, preview) in
            previews.iter().filter(|(object, _)| object.as_ref().is_none_or(|(key, _)| is_shown(key)))
        {
            let shown = object.as_ref().map(|(_, shown)| shown.clone());
            differences.push(Difference::new(id, Some(subject.clone()), shown, preview.clone()));
        }
    }
    differences
}

/// The component that the current spec runs, if that spec is in force.
fn module_in_force(definition: &Definition) -> Option<ModuleRevision> {
    let active: ActiveTemplate = serde_json::from_value(definition.status()["active"].clone()).ok()?;
    active.module.filter(|_| active.generation == definition.generation())
}

pub struct Differ {
    cluster: Cluster,
    evaluator: Evaluator,
    world: ClusterWorld,
    previewer: Previewer,
    /// Without them, stored configs are passed over.
    configs: Option<Settings>,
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
        Self {
            previewer: Previewer::new(cluster.clone()),
            configs: None,
            cluster,
            evaluator,
            world,
            inventories,
            owners,
        }
    }

    /// Counts namespace-configuration-operator's kinds among the stored templates.
    pub fn with_configs(self, configs: Option<Settings>) -> Self {
        Self { configs, ..self }
    }

    /// Why deletions cannot be shown, as for a tenant, who may not read inventories.
    pub fn blind_spot(&self) -> Option<&Problem> {
        self.inventories.as_ref().err()
    }

    /// Compares the stored templates of one namespace, or else of the cluster and all namespaces. With `names`, only
    /// those. Gives their number too.
    pub async fn diff_stored(
        &self,
        namespace: Option<&str>,
        names: &[String],
    ) -> kube::Result<(usize, Vec<Difference>)> {
        let (client, all) = (self.cluster.client(), ListParams::default());
        let mut stored = Vec::new();
        let tenants: Api<WasmTemplate> = match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => {
                stored.extend(
                    Api::<ClusterWasmTemplate>::all(client.clone()).list(&all).await?.iter().map(Definition::new),
                );
                if self.configs.is_some() {
                    stored.extend(
                        [self.stored::<0>().await?, self.stored::<1>().await?, self.stored::<2>().await?].concat(),
                    );
                }
                Api::all(client)
            }
        };
        stored.extend(tenants.list(&all).await?.iter().map(Definition::new));
        stored.retain(|definition| names.is_empty() || names.contains(&definition.id.name));
        let (mut found, configs) = (Vec::new(), self.configs.clone().unwrap_or_default());
        for definition in &stored {
            found.extend(match definition.spec().and_then(|spec| to_model(&definition.id, spec, &configs)) {
                Ok(template) => self.diff_unloaded(template, module_in_force(definition)).await,
                Err(problem) => Difference::blocked(&definition.id, problem),
            });
        }
        Ok((stored.len(), found))
    }

    /// The CRD may be absent, and someone who may list witgate's templates need not be allowed to list these.
    async fn stored<const KIND: usize>(&self) -> kube::Result<Vec<Definition>> {
        match Api::<Config<KIND>>::all(self.cluster.client()).list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(Vec::new()),
            listed => Ok(listed?.iter().map(Definition::new).filter(|own| !is_held(own)).collect()),
        }
    }

    /// As [`Self::diff`], with the module that the template names taken from the cluster. One in a registry is pulled,
    /// unless `pulled` says where the controller has stored it.
    pub async fn diff_unloaded(&self, template: Template, pulled: Option<ModuleRevision>) -> Vec<Difference> {
        let id = template.id.clone();
        match self.load(template, pulled).await {
            Ok(loaded) => self.diff(&loaded).await,
            Err(problem) => Difference::blocked(&id, problem),
        }
    }

    pub async fn load(
        &self,
        template: Template,
        pulled: Option<ModuleRevision>,
    ) -> Result<Arc<LoadedTemplate>, Problem> {
        let code = match &template.source {
            Source::Inline(program) => Code::Inline(program.clone()),
            _ => {
                let bytes = self.component(&template, pulled).await?;
                Code::Component(self.evaluator.compile(&template.id.owner(), bytes).await.map_err(load_problem)?)
            }
        };
        self.evaluator.load_template(template, code).await.map_err(load_problem)
    }

    async fn component(&self, template: &Template, pulled: Option<ModuleRevision>) -> Result<Vec<u8>, Problem> {
        let (store, limits) = (Store::new(self.cluster.client(), template.id.owner()), self.evaluator.limits());
        let revision = match (&template.source, pulled) {
            (Source::Module(reference), _) => store.revision(reference).await.map_err(module_problem)?,
            (Source::Oci(_), Some(revision)) => revision,
            (Source::Oci(artifact), None) => {
                return pull_as_user(artifact, limits).await.map_err(|cause| Problem::new(Reason::LoadFailed, cause));
            }
            _ => return Err(module_problem(ModuleError::File)),
        };
        store.fetch(&revision, limits).await.map_err(module_problem)
    }

    pub async fn diff(&self, loaded: &LoadedTemplate) -> Vec<Difference> {
        let (template, owner) = (loaded.template(), owner_of(loaded.id()));
        let (client, mut subjects) = match self.subjects(template).await {
            Ok(found) => found,
            Err(problem) => return Difference::blocked(loaded.id(), problem),
        };
        let inventory = self.inventories.iter().flatten().find(|inventory| inventory.owner() == owner);
        for subject in inventory.into_iter().flat_map(Inventory::subjects) {
            subjects.entry(subject).or_default();
        }
        let (client, owner) = (&client, &owner);
        let one = |(key, subject): (ObjectKey, Value)| async move {
            let records = inventory.map(|inventory| inventory.records(&key)).unwrap_or_default();
            (key, self.diff_subject(loaded, client, owner, &subject, &records).await)
        };
        let all: Vec<_> = stream::iter(subjects).map(one).buffered(AT_ONCE).collect().await;
        merge(loaded.id(), &all)
    }

    async fn subjects(&self, template: &Template) -> Result<(kube::Client, BTreeMap<ObjectKey, Value>), Problem> {
        let client = account(&self.world, &template.principal()).await?.client();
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
    ) -> Findings {
        let upkeep = &loaded.template().upkeep;
        if !subject["metadata"]["deletionTimestamp"].is_null() {
            return Findings::default();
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
            Err(unrendered) => {
                return Findings { previews: vec![(None, Preview::from(unrendered.problem))], ..Findings::default() };
            }
        };
        let (mut found, mut wishes) = (Vec::new(), HashMap::new());
        for desired in &desired {
            let record = records.iter().find(|record| record.key == desired.key);
            wishes.insert(desired.key.clone(), (desired.digest(), record.is_some()));
            let preview = match self.owners.get(&desired.key).filter(|other| *other != owner && record.is_none()) {
                Some(other) => Some(Preview::plain(Verb::Blocked, format!("{other} already generates it"))),
                None => self.previewer.preview(client, owner, upkeep, desired, record).await,
            };
            if let Some(preview) = preview {
                let is_served = record.is_some() || preview.verb != Verb::Blocked;
                found.push((Some((desired.key.clone(), desired.shown(is_served))), preview));
            }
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
            found.push((Some((record.key.clone(), record.shown().clone())), preview));
        }
        Findings { previews: found, wishes }
    }
}
