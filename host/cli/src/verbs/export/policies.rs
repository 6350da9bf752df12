//! The policies of witgate and of other projects, each as the revision in force, with their modules and the waivers.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    format::{Role, UNLOADED},
    model::{Language, Owner, Program},
    resources::{ActivePolicy, KindSelector, ModuleReference, ModuleRevision, PolicyStatus},
};
use witgate_cluster::DiscoveryError;
use witgate_controller::format::{ClusterFormat, Exported};
use witgate_evaluate::Code;
use witgate_manifest::KEEPS_MISTAKES;
use witgate_modules::{ModuleError, Store};
use witgate_sandbox::{Component, GroupKind};
use witgate_semantics::kubernetes::{text, type_of};

use super::Exporter;
use crate::{
    formats::FORMATS,
    offline::{ExportedKind, describe, module_directory},
    options::check_namespace_name,
    terminal::{self, Progress},
    verbs::inspect::warn_of_other_library,
};

/// The revisions that were written, by digest.
#[derive(Default)]
pub(super) struct Modules {
    paths: HashMap<(Owner, String), String>,
    /// The kinds that a revision looks up, if a policy runs it.
    reads: HashMap<String, Vec<GroupKind>>,
    /// The kinds that a revision describes, if a policy runs it and it claims keys.
    claims: HashMap<String, Vec<KindSelector>>,
    /// Likewise, if it has CEL's mutations.
    merges: HashMap<String, Vec<KindSelector>>,
}

/// Why a policy or a module has no code. Any other error ends the export.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NoCode(String);

impl Exporter {
    pub(super) async fn export_witgate_kinds(&mut self) -> anyhow::Result<()> {
        let policies = self.list_namespaced("WasmPolicy").await?;
        let policies = [self.list_cluster_scoped("ClusterWasmPolicy").await?, policies].concat();
        let stored =
            [self.list_cluster_scoped("ClusterWasmModule").await?, self.list_namespaced("WasmModule").await?].concat();
        let progress = Progress::new("Exporting policies", Some(stored.len() + policies.len()));
        // The files under test may hold a policy that names one of them.
        for module in &stored {
            let current =
                ModuleRevision::deserialize(&module["spec"]["revisions"][0]).with_context(|| describe(module))?;
            let name = text(&module["metadata"]["name"]);
            if let Err(error) = self.export_module(module, name, &current, false).await {
                let NoCode(cause) = error.downcast()?;
                self.index.left_out.push(format!("{}: {cause}", describe(module)));
            }
            progress.advance(1);
        }
        for policy in &policies {
            self.export_policy(policy).await.with_context(|| format!("cannot export {}", describe(policy)))?;
            progress.advance(1);
        }
        for waiver in self.list_cluster_scoped("PolicyWaiver").await? {
            self.write_policy(as_written(&waiver, waiver["spec"].clone()))?;
        }
        Ok(())
    }

    pub(super) async fn export_format(&mut self, format: &dyn ClusterFormat) -> anyhow::Result<()> {
        let mut kinds = Vec::new();
        for kind in format.kinds().into_iter().filter(|kind| matches!(kind.role, Role::Policy | Role::Support)) {
            let served = self.reader.kinds.iter().filter(|served| kind.is(&served.api.group, &served.api.kind));
            kinds.extend(served.cloned());
        }
        let progress = Progress::new(&format!("Exporting {}'s kinds", format.name()), Some(kinds.len()));
        let mut stored = Vec::new();
        let mut forbidden = Vec::new();
        for resource in &kinds {
            match self.reader.list(resource, None).await? {
                Some(objects) => stored.extend(objects),
                None => forbidden.push(resource.api.plural.clone()),
            }
            progress.advance(1);
        }
        if !forbidden.is_empty() && forbidden.len() == kinds.len() {
            forbidden = vec![format!("all of {}'s kinds", format.name())];
        }
        self.forbidden.extend(forbidden);
        stored.retain(|object| object["metadata"]["deletionTimestamp"].is_null());

        let export = format.export(&stored, &self.evaluator, &self.index.installation.namespace).await;
        for (stored, exported) in stored.iter().zip(export.objects) {
            match exported {
                Exported::InForce(spec) => self.write_policy(as_written(stored, spec))?,
                Exported::Failing(cause) => {
                    let mut object = as_written(stored, stored["spec"].clone());
                    mark_unloaded(&mut object, &cause);
                    self.write_policy(object)?;
                }
                Exported::LeftOut(cause) => self.index.left_out.push(format!("{}: {cause}", describe(stored))),
                Exported::NoEffect => {}
            }
        }
        self.policies += export.policies;
        if let Some(warning) = export.warning {
            terminal::warn(warning);
        }
        for file in export.programs.iter().flat_map(|program| &program.files) {
            self.needs.add_lookups(&self.reader, &file.text, None);
        }
        for synced in export.settings.synced {
            if self.reader.unavailable.contains_key(&synced.group) {
                continue;
            }
            match self.reader.cluster.resolve(&synced.api_version(), &synced.kind).await {
                Ok(resource) => self.needs.add_read(resource, None),
                // The cluster does not serve this version, so no objects of it are missing.
                Err(DiscoveryError::MissingKind { .. }) if self.reader.kind(&synced.group, &synced.kind).is_some() => {}
                Err(DiscoveryError::MissingKind { .. }) => {
                    let (group, kind) = (synced.group, synced.kind);
                    self.index.data.push(ExportedKind { group, kind, namespaces: Vec::new() });
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn write_policy(&mut self, mut object: Value) -> anyhow::Result<()> {
        // A policy that was stored with a mistake is in force as it is, so files must not refuse it.
        if let Some(mistake) = FORMATS.mistakes(&object).refusals.first() {
            terminal::warn(format_args!("{} is exported with a mistake: {mistake}", describe(&object)));
            object["metadata"]["annotations"][KEEPS_MISTAKES] = mistake.field.as_str().into();
        }
        let kind = type_of(&object).1.to_lowercase();
        let name = text(&object["metadata"]["name"]);
        let path = ["policies", &kind].into_iter().chain(object["metadata"]["namespace"].as_str()).chain([name]);
        self.directory.add_object(&Vec::from_iter(path), &object)
    }

    async fn list_cluster_scoped(&mut self, kind: &str) -> anyhow::Result<Vec<Value>> {
        let resource = self.reader.kind(GROUP, kind).context("witgate is not installed in this cluster")?;
        let found = self.reader.list(&resource, None).await?;
        if found.is_none() {
            self.forbidden.push(resource.api.plural);
        }
        Ok(found.unwrap_or_default())
    }

    /// A user who may not list the policies of all namespaces gets those of the context's namespace.
    async fn list_namespaced(&mut self, kind: &str) -> anyhow::Result<Vec<Value>> {
        let resource = self.reader.kind(GROUP, kind).context("witgate is not installed in this cluster")?;
        if self.index.namespaces.is_empty() {
            match self.reader.list(&resource, None).await? {
                Some(all) => return Ok(all),
                None if kind == "WasmPolicy" => {
                    self.index.namespaces.push(self.reader.cluster.default_namespace().to_owned())
                }
                None => bail!("you may not list the {} of all namespaces; name yours with -n", resource.api.plural),
            }
        }
        let mut all = Vec::new();
        for namespace in &self.index.namespaces {
            check_namespace_name(namespace)?;
            let what = format!("{} of the namespace {namespace}", resource.api.plural);
            match self.reader.list(&resource, Some(namespace)).await? {
                Some(found) => all.extend(found),
                None if self.needs_namespaces => bail!("you may not list the {what}; name yours with -n"),
                None => self.forbidden.push(what),
            }
        }
        Ok(all)
    }

    async fn export_policy(&mut self, stored: &Value) -> anyhow::Result<()> {
        let PolicyStatus { conditions, active, has_warnings, .. } =
            Option::deserialize(&stored["status"])?.unwrap_or_default();
        let generation = stored["metadata"]["generation"].as_i64();
        let ready = conditions.iter().find(|ready| ready.type_ == "Ready" && ready.observed_generation == generation);
        let trouble = ready.filter(|ready| ready.status != "True");
        if let Some(Condition { reason, message, .. }) = trouble
            && (reason == "KindNotAllowed"
                || reason == "NamespaceExempt"
                || reason == "InvalidSpec" && active.is_none())
        {
            terminal::note(format_args!("{} judges nothing, and is not exported: {message}", describe(stored)));
            return Ok(());
        }
        if !self.may_read_flags
            && !has_warnings
            && ready.is_some_and(|ready| ready.reason == "InForce")
            && let Some(active) = active.as_ref().filter(|active| Some(active.generation) == generation)
        {
            // The allow list is unknown. A kind that is not on it would have caused a warning.
            let allowed = &mut self.index.installation.tenant_kinds;
            for selector in &active.kinds {
                let names_kinds = !selector.kinds.is_empty() && selector.kinds.iter().all(|kind| kind != "*");
                if names_kinds && !allowed.contains(selector) {
                    allowed.push(selector.clone());
                }
            }
        }
        let spec: Value = match &active {
            Some(active) => active.read_spec().context("its status.active.spec is not JSON")?,
            None => stored["spec"].clone(),
        };
        ensure!(spec.is_object(), "it has no spec");
        if let Some(ActivePolicy { library: Some(name), digest, .. }) = &active {
            warn_of_other_library(name, digest);
        }
        let source = match (active, trouble) {
            (Some(active), _) => self.export_source(stored, &spec, active.module).await,
            (None, Some(trouble)) => Err(NoCode(trouble.message.clone()).into()),
            (None, None) => self.export_source(stored, &spec, None).await,
        };
        let mut policy = as_written(stored, spec);
        match source {
            Ok(source) => policy["spec"]["source"] = source,
            Err(error) => mark_unloaded(&mut policy, &error.downcast::<NoCode>()?.0),
        }
        self.policies += 1;
        self.write_policy(policy)
    }

    /// The source for the exported policy.
    async fn export_source(
        &mut self,
        stored: &Value,
        spec: &Value,
        in_force: Option<ModuleRevision>,
    ) -> anyhow::Result<Value> {
        let given = &spec["source"];
        let tenant = stored["metadata"]["namespace"].as_str();
        // Without a ServiceAccount, a tenant's policy reads nothing.
        let may_read = tenant.is_none() || spec["serviceAccountName"].is_string();
        let kinds: Vec<KindSelector> = Vec::deserialize(&spec["match"]["kinds"]).unwrap_or_default();
        if let Some(name) = given["library"].as_str() {
            let module = self.evaluator.library_module(&owner(stored), name).await;
            let component = module.map_err(|error| no_code_if_permanent(error.into()))?;
            self.describe(&owner(stored), &component).await?;
            self.add_needs(component.digest(), &kinds, tenant, may_read);
            return Ok(given.clone());
        }
        let revision = match (in_force, given["module"].as_str()) {
            (Some(revision), _) => revision,
            (None, Some(reference)) => self.store(stored).revision(reference).await.map_err(no_code_if_permanent)?,
            (None, None) if given["oci"].is_string() => bail!(NoCode("it has not been pulled yet".to_owned())),
            (None, None) => {
                let libraries: Vec<String> = Vec::deserialize(&given["libs"]).unwrap_or_default();
                let rego = Program::rego("spec.source", text(&given["rego"]), &libraries);
                if may_read {
                    let all_text: String = rego.files.iter().map(|file| file.text.as_str()).collect();
                    self.needs.add_lookups(&self.reader, &all_text, tenant);
                }
                if !given["cel"]["claims"][0].is_null() || self.claims_keys_inline(stored, rego).await? {
                    self.add_claims(&kinds, tenant);
                }
                if given["cel"]["mutations"][0].is_object() {
                    self.needs.add_schemas(&kinds);
                }
                return Ok(given.clone());
            }
        };
        let name = given["module"].as_str().map_or("pulled", |reference| ModuleReference::parse(reference).name);
        let short_digest: String = revision.digest.trim_start_matches("sha256:").chars().take(12).collect();
        let name = format!("{name}-{short_digest}");
        let path = self.export_module(stored, &name, &revision, true).await?;
        self.add_needs(&revision.digest, &kinds, tenant, may_read);
        Ok(json!({"file": format!("{}{path}", "../".repeat(if tenant.is_some() { 3 } else { 2 }))}))
    }

    /// Adds what a policy on `kinds` needs of the cluster, if it runs the component with this digest.
    fn add_needs(&mut self, digest: &str, kinds: &[KindSelector], tenant: Option<&str>, may_read: bool) {
        let reads = self.modules.reads.get(digest).into_iter().flatten().filter(|_| may_read);
        for resource in reads.filter_map(|read| self.reader.kind(&read.group, &read.kind)) {
            self.needs.add_read(resource, tenant);
        }
        if let Some(described) = self.modules.claims.get(digest).cloned() {
            self.add_claims(if kinds.is_empty() { &described } else { kinds }, tenant);
        }
        if let Some(described) = self.modules.merges.get(digest) {
            self.needs.add_schemas(if kinds.is_empty() { described } else { kinds });
        }
    }

    async fn claims_keys_inline(&self, stored: &Value, rego: Program) -> anyhow::Result<bool> {
        // Most policies need not be compiled to tell.
        if !rego.files[0].text.contains("claimed_keys") {
            return Ok(false);
        }
        let code = Code::Inline(Arc::new(rego));
        match self.evaluator.claims_keys(&owner(stored), &code).await {
            Err(error) if error.is_transient() => Err(error.into()),
            claims => Ok(claims.unwrap_or_default()),
        }
    }

    /// Writes a revision of the owner of `user` as `name`, unless it has a file already. Gives that file.
    async fn export_module(
        &mut self,
        user: &Value,
        name: &str,
        revision: &ModuleRevision,
        is_run: bool,
    ) -> anyhow::Result<String> {
        let key = (owner(user), revision.digest.clone());
        let known = self.modules.paths.get(&key).filter(|_| is_run).cloned();
        let is_described = self.modules.reads.contains_key(&key.1);
        if let Some(path) = known.as_ref().filter(|_| is_described) {
            return Ok(path.clone());
        }
        let bytes = self.store(user).fetch(revision, self.evaluator.limits()).await.map_err(no_code_if_permanent)?;
        let path = match known {
            Some(path) => path,
            None => self.directory.add_module(&[module_directory(&key.0), vec![name]].concat(), &bytes)?,
        };
        if is_run && !is_described {
            let component = match self.evaluator.compile(&key.0, bytes).await {
                Ok(component) => component,
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => bail!(NoCode(error.to_string())),
            };
            self.describe(&key.0, &component).await?;
        }
        self.modules.paths.insert(key, path.clone());
        Ok(path)
    }

    async fn describe(&mut self, owner: &Owner, component: &Arc<Component>) -> anyhow::Result<()> {
        let description = component.description();
        self.modules.reads.insert(component.digest().to_owned(), description.reads.clone());
        let selector = |GroupKind { group, kind }| KindSelector { api_groups: vec![group], kinds: vec![kind] };
        let described: Vec<_> = description.kinds.iter().cloned().map(selector).collect();
        if description.mutates && component.source().is_some_and(|source| source.language == Language::Cel.engine()) {
            self.modules.merges.insert(component.digest().to_owned(), described.clone());
        }
        if self.evaluator.claims_keys(owner, &Code::Component(component.clone())).await? {
            self.modules.claims.insert(component.digest().to_owned(), described);
        }
        Ok(())
    }

    fn store(&self, user: &Value) -> Store {
        Store::new(self.reader.cluster.client(), owner(user))
    }
}

fn owner(object: &Value) -> Owner {
    object["metadata"]["namespace"].as_str().map_or(Owner::Cluster, |namespace| Owner::Tenant(namespace.to_owned()))
}

/// A transient error ends the export. A permanent error is the module's own.
fn no_code_if_permanent(error: ModuleError) -> anyhow::Error {
    if error.is_transient() { error.into() } else { NoCode(error.to_string()).into() }
}

/// Makes `policy` fail on all that it matches, as a policy that has never loaded does in the cluster. Unmarked, it
/// would make the whole export unreadable. Left out, it would allow everything.
fn mark_unloaded(policy: &mut Value, cause: &str) {
    terminal::warn(format_args!("{} is exported to fail on all that it matches: {cause}", describe(policy)));
    policy["metadata"]["annotations"][UNLOADED] = terminal::printable(cause).into();
}

/// A policy as its author would write it, with `spec` in place of the stored one.
fn as_written(stored: &Value, spec: Value) -> Value {
    let mut metadata = stored["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|field, value| {
        ["name", "namespace", "labels", "annotations"].contains(&&**field) && *value != json!({})
    });
    json!({"apiVersion": stored["apiVersion"], "kind": stored["kind"], "metadata": metadata, "spec": spec})
}
