//! What the controller would do for a template, worked out with the caller's own credentials and no write.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use kube::{Resource, api::ListParams};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use witgate_api::{
    model::{Id, Source, Template},
    resources::{ModuleRevision, WasmTemplate},
};
use witgate_cluster::Cluster;
use witgate_evaluate::{Code, Evaluator, LoadedTemplate};
use witgate_lookups::ClusterWorld;
use witgate_modules::{
    Images, ModuleError, Store,
    oci::{TrustedRoots, pull_as_user},
};
use witgate_reconcile::{
    Digester, Endpoint, Evidence, Grant, Holder, Inventory, ObjectKey, PendingDeletions, Preview, Previewer, Problem,
    Proposal, PruneLimiter, Reason, Verb,
};

use super::{
    TemplateKinds,
    context::account,
    definition::Definition,
    kinds::owner_of,
    render::render,
    revision::{SubjectKind, load_problem, module_problem},
    watches::as_subject,
};
use crate::world::HookedWorld;

const AT_ONCE: usize = 16;

/// One thing that would happen.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub template: String,
    /// Absent when the template as a whole is blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<ObjectKey>,
    /// Absent when the render has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<ObjectKey>,
    #[serde(flatten)]
    pub preview: Preview,
}

impl Difference {
    /// For a template that can do nothing at all.
    pub fn blocked(id: &Id, problem: Problem) -> Self {
        Self::new(id, None, None, problem.into())
    }

    fn new(id: &Id, subject: Option<ObjectKey>, object: Option<ObjectKey>, preview: Preview) -> Self {
        Self { template: owner_of(id), subject, object, preview }
    }
}

/// A template with its subjects, and the client of its ServiceAccount.
struct Selection {
    loaded: Arc<LoadedTemplate>,
    client: kube::Client,
    /// A subject that no longer exists is null.
    subjects: Vec<(ObjectKey, Value)>,
}

pub struct Differ {
    cluster: Cluster,
    evaluator: Evaluator,
    world: ClusterWorld,
    /// Until it is replaced, it allows no registry.
    pub images: Images,
    kinds: TemplateKinds,
    inventories: Result<Vec<Inventory>, Problem>,
}

impl Differ {
    /// `namespace` is witgate's own.
    pub async fn new(cluster: Cluster, evaluator: Evaluator, kinds: TemplateKinds, namespace: &str) -> Self {
        let world = ClusterWorld::new(cluster.clone(), namespace, evaluator.limits().clone());
        let inventories = Inventory::load(&cluster.client(), namespace).await;
        let images = Images::of_user(Vec::new(), Vec::new(), TrustedRoots::default(), evaluator.limits());
        Self { cluster, evaluator, world, images, kinds, inventories }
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
        let mut stored = self.list(namespace).await?;
        stored.retain(|definition| names.is_empty() || names.contains(&definition.id.name));
        let (mut found, mut templates) = (Vec::new(), Vec::new());
        for definition in &stored {
            match self.load_stored(definition).await {
                Ok(loaded) => templates.push(loaded),
                Err(problem) => found.push(Difference::blocked(&definition.id, problem)),
            }
        }
        found.extend(self.diff(&templates).await);
        Ok((stored.len(), found))
    }

    /// What applying `templates` together would do.
    pub async fn diff(&self, templates: &[Arc<LoadedTemplate>]) -> Vec<Difference> {
        let inventories = self.inventories.as_deref().unwrap_or_default();
        let mut previewer = Previewer::new(self.cluster.clone(), inventories, self.secret_readers(templates).await);
        let (mut found, mut selections, mut proposals) = (Vec::new(), Vec::new(), Vec::new());
        for loaded in templates {
            match self.selection(loaded.clone()).await {
                Ok(selection) => selections.push(selection),
                Err(problem) => found.push(Difference::blocked(loaded.id(), problem)),
            }
        }
        for selection in &selections {
            proposals.push(self.propose(selection, &previewer, &mut found).await);
        }
        let is_dropping = |(_, proposals): &(_, &Vec<Proposal>)| proposals.iter().any(Proposal::drops_any);
        let dropping =
            selections.iter().zip(&proposals).filter(is_dropping).map(|(selection, _)| selection.loaded.id());
        let recipients = self.possible_recipients(dropping.collect(), templates).await;
        for selection in &recipients {
            proposals.push(self.propose(selection, &previewer, &mut Vec::new()).await);
        }
        proposals.iter().flatten().for_each(|proposal| previewer.ask(proposal));
        proposals.iter().take(selections.len()).flatten().for_each(|proposal| previewer.release_dropped(proposal));
        for (index, (selection, proposals)) in selections.iter().chain(&recipients).zip(&proposals).enumerate() {
            found.extend(self.preview(selection, proposals, &previewer, index >= selections.len()).await);
        }
        found
    }

    /// By owner, whether a template of these namespaces has read a Secret, for a caller who cannot read inventories.
    async fn secret_readers(&self, templates: &[Arc<LoadedTemplate>]) -> HashMap<String, bool> {
        let namespaces: HashSet<_> = templates.iter().filter_map(|loaded| loaded.id().namespace.as_deref()).collect();
        let mut readers = HashMap::new();
        for namespace in namespaces.into_iter().filter(|_| self.inventories.is_err()) {
            for definition in self.list(Some(namespace)).await.unwrap_or_default() {
                // Objects are written before the status that tells of them.
                let is_progressing = definition.status.conditions.iter().any(|ready| ready.reason == "Progressing");
                let may_have_read = !definition.is_reported() || is_progressing || definition.status.has_read_secrets;
                readers.insert(owner_of(&definition.id), may_have_read);
            }
        }
        readers
    }

    /// The other stored templates of the owners of `dropping`.
    async fn possible_recipients(&self, dropping: Vec<&Id>, given: &[Arc<LoadedTemplate>]) -> Vec<Selection> {
        let owners: HashSet<_> = dropping.iter().map(|id| &id.namespace).collect();
        let mut recipients = Vec::new();
        for namespace in owners {
            for definition in self.list(namespace.as_deref()).await.unwrap_or_default() {
                let is_given = given.iter().any(|loaded| *loaded.id() == definition.id);
                if definition.id.namespace == *namespace
                    && !is_given
                    && !definition.is_paused()
                    && let Ok(loaded) = self.load_stored(&definition).await
                {
                    recipients.extend(self.selection(loaded).await);
                }
            }
        }
        recipients
    }

    fn inventory(&self, id: &Id) -> Option<&Inventory> {
        let owner = owner_of(id);
        self.inventories.iter().flatten().find(|inventory| *inventory.owner == *owner)
    }

    /// A subject whose render fails is added to `failed`.
    async fn propose<'a>(
        &'a self,
        selection: &'a Selection,
        previewer: &Previewer,
        failed: &mut Vec<Difference>,
    ) -> Vec<Proposal<'a>> {
        let Selection { loaded, client, subjects } = selection;
        let owner = &Arc::from(owner_of(loaded.id()));
        let inventory = self.inventory(loaded.id());
        let upkeep = &loaded.template().upkeep;
        let one = |(key, subject): &'a (ObjectKey, Value)| async move {
            let holder = Holder { owner: Arc::clone(owner), subject: key.clone().into() };
            let (evidence, desired) = if subject.is_null() {
                (Evidence::SubjectDeleted, Vec::new())
            } else if !loaded.selects(subject) || previewer.claims.descends_from_itself(&holder) {
                (Evidence::Deselected, Vec::new())
            } else {
                let rendered = render(
                    &self.evaluator,
                    &HookedWorld(&self.world, &self.images),
                    loaded,
                    subject,
                    upkeep,
                    &Digester::default(),
                )
                .await;
                (Evidence::Rendered, rendered.map_err(|failure| (key.clone(), failure.problem))?)
            };
            Ok(Proposal { holder, inventory, upkeep, client, desired, evidence })
        };
        let all: Vec<_> = stream::iter(subjects.iter().map(one)).buffered(AT_ONCE).collect().await;
        let mut note =
            |(key, problem): (_, Problem)| failed.push(Difference::new(loaded.id(), Some(key), None, problem.into()));
        all.into_iter().filter_map(|proposal| proposal.map_err(&mut note).ok()).collect()
    }

    async fn preview(
        &self,
        selection: &Selection,
        proposals: &[Proposal<'_>],
        previewer: &Previewer,
        only_inherited: bool,
    ) -> Vec<Difference> {
        let previews = proposals.iter().map(|proposal| previewer.preview(proposal, only_inherited));
        let all: Vec<_> = stream::iter(previews).buffered(AT_ONCE).collect().await;
        let is_limited = |proposal: &Proposal, preview: &Preview| {
            matches!(preview.verb, Verb::Delete | Verb::Withdraw) && proposal.evidence != Evidence::SubjectDeleted
        };
        let (id, mut pending) = (selection.loaded.id(), PendingDeletions::default());
        for (proposal, findings) in proposals.iter().zip(&all) {
            let removals = findings.iter().filter(|(_, preview)| is_limited(proposal, preview)).count();
            pending.objects += removals;
            pending.subjects += usize::from(removals > 0);
        }
        pending.listed = self.inventory(id).map_or(0, Inventory::objects);
        pending.leaves_nothing = proposals.iter().all(|proposal| proposal.desired.is_empty());
        let mut limiter = PruneLimiter::default();
        limiter.note_edit(pending.listed);
        let is_held = !limiter.allows(pending, selection.loaded.template().upkeep.prune_limit, false, Instant::now());
        let mut found = Vec::new();
        for (proposal, findings) in proposals.iter().zip(all) {
            for (object, mut preview) in findings {
                if is_held && is_limited(proposal, &preview) {
                    preview.why = preview.why.map(|why| why + "; this prune waits to be acknowledged");
                }
                let subject = ObjectKey::clone(&proposal.holder.subject);
                found.push(Difference::new(id, Some(subject), Some(object), preview));
            }
        }
        found
    }

    /// The templates of one namespace, or else the cluster's and then those of all namespaces.
    async fn list(&self, namespace: Option<&str>) -> kube::Result<Vec<Definition>> {
        let is_asked = |name: &str| namespace.is_none() || name == WasmTemplate::kind(&());
        let mut stored = Vec::new();
        for kind in self.kinds.iter().filter(|kind| kind.is_enabled() && is_asked(kind.kind().name)) {
            let objects = match kind.api(self.cluster.client(), namespace).list(&ListParams::default()).await {
                // The CRD may be absent, and someone who may list witgate's templates need not be allowed to list these.
                Err(kube::Error::Api(status)) if !kind.is_witgates() && matches!(status.code, 403 | 404) => continue,
                listed => listed?,
            };
            stored.extend(objects.into_iter().map(|object| Definition::new(kind, object, None)));
        }
        stored.retain(|definition| !definition.is_held());
        stored.sort_by_key(|definition| definition.id.namespace.is_some());
        Ok(stored)
    }

    async fn load_stored(&self, definition: &Definition) -> Result<Arc<LoadedTemplate>, Problem> {
        let in_force = definition.status.active.as_ref().filter(|active| active.generation == definition.generation());
        self.load(definition.to_model()?, in_force.and_then(|active| active.module.clone())).await
    }

    /// The module that the template names is taken from the cluster. One in a registry is pulled, unless `pulled` says
    /// where the controller has stored it.
    pub async fn load(
        &self,
        template: Template,
        pulled: Option<ModuleRevision>,
    ) -> Result<Arc<LoadedTemplate>, Problem> {
        let code = match &template.source {
            Source::Inline(program) => Code::Inline(program.clone()),
            Source::Library(name) => {
                Code::Component(self.evaluator.library_module(&template.id.owner(), name).await.map_err(load_problem)?)
            }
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
                let failed = |cause: String| Problem::new(Reason::LoadFailed, cause);
                let roots = TrustedRoots::of_user(&[]).map_err(|error| failed(error.to_string()))?;
                return pull_as_user(artifact, &roots, limits).await.map_err(failed);
            }
            _ => return Err(module_problem(ModuleError::File)),
        };
        store.fetch(&revision, limits).await.map_err(module_problem)
    }

    async fn selection(&self, loaded: Arc<LoadedTemplate>) -> Result<Selection, Problem> {
        let template = loaded.template();
        let client = account(&self.world, template).await?.client();
        let kind = SubjectKind::of(&self.cluster, template).await?;
        let failed = |error| {
            Problem::of_request(&error, Grant::new(&kind.resource, Grant::READ)).about(template.upkeep.names.subjects)
        };
        let found: Vec<Value> = match &kind.tenant_namespace {
            Some(name) => {
                let namespace = Endpoint::new(client.clone(), &kind.resource, None, name).get().await;
                Vec::from_iter(namespace.map_err(failed)?)
            }
            None => {
                let reader = if kind.is_namespace() { self.cluster.client() } else { client.clone() };
                let resource = witgate_cluster::Resource { api: kind.resource.clone(), namespaced: true };
                let listed = resource.objects(reader, kind.namespace.as_deref()).list(&ListParams::default()).await;
                listed.map_err(failed)?.into_iter().map(|object| json!(object)).collect()
            }
        };
        let subjects = found.into_iter().map(|object| as_subject(object, &kind.resource));
        let mut subjects: BTreeMap<_, _> = subjects.map(|subject| (ObjectKey::of(&subject), subject)).collect();
        for subject in self.inventory(loaded.id()).into_iter().flat_map(Inventory::subjects) {
            subjects.entry(subject).or_default();
        }
        subjects.retain(|_, subject| subject["metadata"]["deletionTimestamp"].is_null());
        Ok(Selection { loaded, client, subjects: subjects.into_iter().collect() })
    }
}
