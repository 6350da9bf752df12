//! One object: what is stored, and which revision of it is in force.

use std::{sync::Arc, time::Instant};

use serde_json::Value;
use witgate_controller::revision::{LoadFailure, Revision, Revisions};
use witgate_evaluate::LoadedPolicy;

use super::status::Reported;
use crate::{
    definitions::{self, ServedKind},
    id_of,
    kinds::Group,
    loader::{LoadedObject, Loader, Template, status_of_witgate, stored_revision},
    metrics::Metrics,
    translate,
};

pub(super) struct TrackedObject {
    pub(super) group: Group,
    pub(super) served: Arc<ServedKind>,
    pub(super) object: Arc<Value>,
    /// For a Constraint, the revision of its template that it was last loaded with.
    pub(super) loaded_with: Option<Arc<Template>>,
    /// A spec is JSON text.
    pub(super) revisions: Revisions<String, LoadedRevision>,
    /// A policy that fails on every request, in place of a Constraint that has never loaded.
    placeholder: Option<Arc<LoadedPolicy>>,
    /// The policy that admission last got for this object.
    pub(super) published: Option<Arc<LoadedPolicy>>,
    pub(super) reported: Option<Reported>,
}

pub(super) struct LoadedRevision {
    object: LoadedObject,
    /// For a template, the CRD of its Constraints.
    crd: Option<Arc<Value>>,
    /// For a Constraint, the revision of its template that it runs.
    template: Option<Arc<Template>>,
}

impl TrackedObject {
    pub(super) fn new(group: Group, served: Arc<ServedKind>) -> Self {
        Self {
            group,
            served,
            object: Arc::default(),
            loaded_with: None,
            revisions: Revisions::default(),
            placeholder: None,
            published: None,
            reported: None,
        }
    }

    pub(super) async fn update(
        &mut self,
        object: Arc<Value>,
        template: Option<Arc<Template>>,
        loader: Loader<'_>,
        metrics: &Metrics,
    ) {
        let parts = ["/spec", "/metadata/generation", "/metadata/labels", "/metadata/annotations"];
        let is_same = Arc::ptr_eq(&self.object, &object)
            || parts.iter().all(|part| self.object.pointer(part) == object.pointer(part));
        let is_same = is_same && self.loaded_with.as_ref().map(Arc::as_ptr) == template.as_ref().map(Arc::as_ptr);
        let is_status_new =
            !Arc::ptr_eq(&self.object, &object) && self.object["status"]["byPod"] != object["status"]["byPod"];
        self.object = object;
        self.loaded_with = template;
        // A replica that started first may have nothing in force, and learns of the earlier template from the status.
        let may_fall_back = self.loaded().is_none() && self.earlier_template().is_some() && is_status_new;
        if is_same && !self.may_recover() && !may_fall_back {
            return;
        }
        let generation = self.object["metadata"]["generation"].as_i64().unwrap_or_default();
        let wanted = Revision::new(generation, self.object["spec"].to_string());
        let began = Instant::now();
        let loaded = self.load(&wanted, self.loaded_with.as_ref(), loader).await;
        metrics.count_load(self.group, loaded.is_ok(), began.elapsed());
        if let Err(failure) = &loaded {
            tracing::warn!(object = %id_of(&self.object), cause = failure.message, "cannot load one of Gatekeeper's objects");
            // The lease holder may have loaded a later revision, which may deny what the one here admits.
            let generations = stored_revision(&self.object).zip(self.revisions.in_force());
            let is_behind = generations.is_some_and(|(stored, here)| here.generation < stored.generation);
            if self.group == Group::Constraints && failure.is_transient && is_behind {
                self.revisions.unload();
            }
        }
        // After a change of its template, a Constraint's last good spec is tried with the new code.
        self.revisions.reload();
        self.revisions.update(Ok(wanted.clone()), self.last_good());
        self.revisions.finish(wanted, loaded);
        if let Some(last_good) = self.revisions.next().cloned() {
            let loaded = self.load(&last_good, self.loaded_with.as_ref(), loader).await;
            self.revisions.finish(last_good, loaded);
        }
        if self.loaded().is_none() {
            self.load_with_earlier_template(loader).await;
        }
        let failure = self.revisions.failure().filter(|_| self.group == Group::Constraints && self.loaded().is_none());
        self.placeholder = failure.map(|failure| {
            let outline = translate::outline(&self.object, self.loaded_with.as_ref().map(|template| &template.model));
            LoadedPolicy::broken(loader.apply_options(outline), false, &failure.message)
        });
    }

    /// Puts back in force what a Constraint ran before its template changed to one that the Constraint does not fit.
    async fn load_with_earlier_template(&mut self, loader: Loader<'_>) -> Option<()> {
        let last_good = self.last_good()?;
        let template = Arc::new(loader.template(&self.earlier_template()?.parse().ok()?).await.ok()?);
        let loaded = self.load(&last_good, Some(&template), loader).await.ok()?;
        self.revisions.finish(last_good, Ok(loaded));
        Some(())
    }

    /// The template that a Constraint's last good revision runs, unless that is the current one. The status holds it.
    pub(super) fn earlier_template(&self) -> Option<&str> {
        let Some(loaded) = self.revisions.loaded() else {
            return status_of_witgate(&self.object)?["lastGoodTemplate"].as_str();
        };
        let source = loaded.template.as_ref()?.source.as_str();
        self.loaded_with.as_ref().is_none_or(|current| current.source != source).then_some(source)
    }

    async fn load(
        &self,
        source: &Revision<String>,
        template: Option<&Arc<Template>>,
        loader: Loader<'_>,
    ) -> Result<LoadedRevision, LoadFailure> {
        let mut object = Value::clone(&self.object);
        object["spec"] = serde_json::from_str(&source.spec).unwrap_or_else(|_| source.spec.as_str().into());
        if let Some(template) = template {
            template.model.prune(&mut object);
        }
        let loaded = loader.load(self.group, &object, template.map(Arc::as_ref)).await?;
        let crd = match &loaded {
            LoadedObject::Template(loaded) => Some(definitions::of_template(&loaded.model, &object, source.generation)),
            _ => None,
        };
        Ok(LoadedRevision { object: loaded, crd: crd.map(Arc::new), template: template.cloned() })
    }

    pub(super) fn last_good(&self) -> Option<Revision<String>> {
        self.revisions.in_force().cloned().or_else(|| stored_revision(&self.object))
    }

    pub(super) fn may_recover(&self) -> bool {
        self.revisions.failure().is_some_and(|failure| failure.is_transient)
    }

    pub(super) fn loaded(&self) -> Option<&LoadedObject> {
        self.revisions.loaded().map(|loaded| &loaded.object)
    }

    pub(super) fn template(&self) -> Option<&Arc<Template>> {
        if let Some(LoadedObject::Template(template)) = self.loaded() { Some(template) } else { None }
    }

    pub(super) fn crd(&self) -> Option<&Arc<Value>> {
        self.revisions.loaded()?.crd.as_ref()
    }

    /// The policy that should check requests for this object.
    pub(super) fn candidate(&self) -> Option<&Arc<LoadedPolicy>> {
        if let Some(LoadedObject::Policy(policy)) = self.loaded() { Some(policy) } else { self.placeholder.as_ref() }
    }
}
