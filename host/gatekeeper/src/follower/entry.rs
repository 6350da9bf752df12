//! One object: what is stored, and which revision of it is in force.

use std::{sync::Arc, time::Instant};

use serde::Deserialize;
use serde_json::Value;
use witgate_controller::revision::{LoadFailure, Revision, Revisions};
use witgate_evaluate::LoadedPolicy;

use super::status::{POD_ID, Reported};
use crate::{
    Controller,
    definitions::{self, Served},
    id_of, items,
    kinds::Role,
    metrics::Metrics,
    reading::{Meaning, Reader, Template},
    text,
};

pub(super) struct Entry {
    pub(super) role: Role,
    pub(super) served: Arc<Served>,
    pub(super) object: Arc<Value>,
    /// For a Constraint, the revision of its template that it was last read by.
    pub(super) basis: Option<Arc<Template>>,
    /// A spec is JSON text.
    pub(super) revisions: Revisions<String, Loaded>,
    stand_in: Option<Arc<LoadedPolicy>>,
    /// What was last published in its name.
    pub(super) serving: Option<Arc<LoadedPolicy>>,
    pub(super) reported: Option<Reported>,
}

pub(super) struct Loaded {
    meaning: Meaning,
    /// For a template.
    pub(super) crd: Option<Arc<Value>>,
}

/// The last good revision in a stored object's status, where it outlives a restart.
pub(crate) fn stored_revision(object: &Value) -> Option<Revision<String>> {
    Revision::deserialize(&status_of_witgate(object)?["lastGood"]).ok()
}

pub(crate) fn status_of_witgate(object: &Value) -> Option<&Value> {
    items(&object["status"]["byPod"]).find(|pod| pod["id"] == POD_ID)
}

impl Entry {
    pub(super) fn new(role: Role, served: Arc<Served>) -> Self {
        let object = Arc::default();
        Self {
            role,
            served,
            object,
            basis: None,
            revisions: Revisions::default(),
            stand_in: None,
            serving: None,
            reported: None,
        }
    }

    pub(super) async fn update(
        &mut self,
        object: Arc<Value>,
        template: Option<Arc<Template>>,
        reader: Reader<'_>,
        metrics: &Metrics,
    ) {
        let parts = ["/spec", "/metadata/generation", "/metadata/labels", "/metadata/annotations"];
        let is_same = Arc::ptr_eq(&self.object, &object)
            || parts.iter().all(|part| self.object.pointer(part) == object.pointer(part));
        let is_same = is_same && self.basis.as_ref().map(Arc::as_ptr) == template.as_ref().map(Arc::as_ptr);
        (self.object, self.basis) = (object, template);
        if is_same && !self.may_recover() {
            return;
        }
        let generation = self.object["metadata"]["generation"].as_i64().unwrap_or_default();
        let wanted = Revision::new(generation, self.object["spec"].to_string());
        let began = Instant::now();
        let loaded = self.load(&wanted, reader).await;
        metrics.count_load(self.role, loaded.is_ok(), began.elapsed());
        if let Err(failure) = &loaded {
            tracing::warn!(object = %id_of(&self.object), cause = failure.message, "cannot load one of Gatekeeper's objects");
            // The lease holder may have loaded a later revision, which may deny what the one here admits.
            let generations = stored_revision(&self.object).zip(self.revisions.in_force());
            let is_behind = generations.is_some_and(|(stored, here)| here.generation < stored.generation);
            if self.role == Role::Constraint && failure.is_transient && is_behind {
                self.revisions.unload();
            }
        }
        // After a change of its template, a Constraint's last good spec is tried with the new code.
        self.revisions.reload();
        self.revisions.update(Ok(wanted.clone()), self.last_good());
        self.revisions.finish(wanted, loaded);
        if let Some(last_good) = self.revisions.next().cloned() {
            let loaded = self.load(&last_good, reader).await;
            self.revisions.finish(last_good, loaded);
        }
        let failure = self.revisions.failure().filter(|_| self.role == Role::Constraint && self.meaning().is_none());
        self.stand_in = failure.map(|failure| reader.stand_in(&self.object, self.basis.as_deref(), failure));
    }

    async fn load(&self, source: &Revision<String>, reader: Reader<'_>) -> Result<Loaded, LoadFailure> {
        let mut object = Value::clone(&self.object);
        object["spec"] = serde_json::from_str(&source.spec).unwrap_or_else(|_| source.spec.as_str().into());
        self.basis.iter().for_each(|template| template.model.prune(&mut object));
        let meaning = reader.read(self.role, &object, self.basis.as_deref()).await?;
        let crd = match &meaning {
            Meaning::Template(own) => Some(Arc::new(definitions::of_template(&own.model, &object, source.generation))),
            _ => None,
        };
        Ok(Loaded { meaning, crd })
    }

    pub(super) fn last_good(&self) -> Option<Revision<String>> {
        self.revisions.in_force().cloned().or_else(|| stored_revision(&self.object))
    }

    pub(super) fn may_recover(&self) -> bool {
        self.revisions.failure().is_some_and(|failure| failure.is_transient)
    }

    pub(super) fn meaning(&self) -> Option<&Meaning> {
        self.revisions.loaded().map(|loaded| &loaded.meaning)
    }

    pub(super) fn template(&self) -> Option<&Arc<Template>> {
        if let Some(Meaning::Template(template)) = self.meaning() { Some(template) } else { None }
    }

    /// What should judge requests in its name.
    pub(super) fn candidate(&self) -> Option<&Arc<LoadedPolicy>> {
        if let Some(Meaning::Policy(policy)) = self.meaning() { Some(policy) } else { self.stand_in.as_ref() }
    }

    /// Why a Config has no effect where it is.
    pub(super) fn misplacement(&self, controller: &Controller) -> Option<String> {
        let namespace = (self.role == Role::Config).then(|| text(&self.object, "/metadata/namespace"))?;
        controller.options.misplaced_config(namespace, &controller.services.namespace)
    }
}
