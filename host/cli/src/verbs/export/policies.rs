//! witgate's own policies, each as the revision in force, with their modules and the waivers.

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    format::UNLOADED,
    model::Owner,
    resources::{ModuleReference, ModuleRevision, PolicyStatus},
};
use witgate_manifest::KEEPS_MISTAKES;
use witgate_modules::{ModuleError, Store};
use witgate_sandbox::GroupKind;
use witgate_semantics::kubernetes::{text, type_of};

use super::{Exporter, reader::as_written};
use crate::{
    formats::FORMATS,
    offline::{describe, module_directory},
    options::check_namespace_name,
    terminal::{self, Progress},
};

/// The revisions that were written, by digest.
#[derive(Default)]
struct Modules {
    paths: HashMap<(Owner, String), String>,
    /// The kinds that a revision looks up, if a policy runs it.
    reads: HashMap<String, Vec<GroupKind>>,
}

impl Exporter {
    pub(super) async fn export_witgate_kinds(&mut self) -> anyhow::Result<()> {
        let policies = self.list_namespaced("WasmPolicy").await?;
        let policies = [self.list_cluster_scoped("ClusterWasmPolicy").await?, policies].concat();
        let stored =
            [self.list_cluster_scoped("ClusterWasmModule").await?, self.list_namespaced("WasmModule").await?].concat();
        let progress = Progress::new("Exporting policies", Some(stored.len() + policies.len()));
        let mut modules = Modules::default();
        // The files under test may hold a policy that names one of them.
        for module in &stored {
            let current =
                ModuleRevision::deserialize(&module["spec"]["revisions"][0]).with_context(|| describe(module))?;
            let name = text(&module["metadata"]["name"]);
            if let Err(cause) = self.export_module(module, name, &current, false, &mut modules).await? {
                self.index.left_out.push(format!("{}: {cause}", describe(module)));
            }
            progress.advance(1);
        }
        for policy in &policies {
            self.export_policy(policy, &mut modules)
                .await
                .with_context(|| format!("cannot export {}", describe(policy)))?;
            progress.advance(1);
        }
        for waiver in self.list_cluster_scoped("PolicyWaiver").await? {
            self.write_policy(as_written(&waiver, waiver["spec"].clone()))?;
        }
        Ok(())
    }

    pub(super) fn write_policy(&mut self, mut object: Value) -> anyhow::Result<()> {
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
            let refusal = || {
                format!("you may not list the {} of the namespace {namespace}; name yours with -n", resource.api.plural)
            };
            all.extend(self.reader.list(&resource, Some(namespace)).await?.with_context(refusal)?);
        }
        Ok(all)
    }

    async fn export_policy(&mut self, stored: &Value, modules: &mut Modules) -> anyhow::Result<()> {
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
        let source = match (active, trouble) {
            (Some(active), _) => self.export_source(stored, &spec, active.module, modules).await?,
            (None, Some(trouble)) => Err(trouble.message.clone()),
            (None, None) => self.export_source(stored, &spec, None, modules).await?,
        };
        let mut policy = as_written(stored, spec);
        match source {
            Ok(source) => policy["spec"]["source"] = source,
            Err(cause) => mark_unloaded(&mut policy, &cause),
        }
        self.policies += 1;
        self.write_policy(policy)
    }

    /// The source for the exported policy, or why the policy has no code.
    async fn export_source(
        &mut self,
        stored: &Value,
        spec: &Value,
        in_force: Option<ModuleRevision>,
        modules: &mut Modules,
    ) -> anyhow::Result<Result<Value, String>> {
        let given = &spec["source"];
        let tenant = stored["metadata"]["namespace"].as_str();
        // Without a ServiceAccount, a tenant's policy reads nothing.
        let may_read = tenant.is_none() || spec["serviceAccountName"].is_string();
        let revision = match (in_force, given["module"].as_str()) {
            (Some(revision), _) => revision,
            (None, Some(reference)) => match split_transient(self.store(stored).revision(reference).await)? {
                Ok(revision) => revision,
                Err(cause) => return Ok(Err(cause)),
            },
            (None, None) if given["oci"].is_string() => return Ok(Err("it has not been pulled yet".to_owned())),
            (None, None) => {
                if may_read {
                    self.needs.add_lookups(&self.reader, text(&given["rego"]), tenant);
                }
                return Ok(Ok(given.clone()));
            }
        };
        let name = given["module"].as_str().map_or("pulled", |reference| ModuleReference::parse(reference).name);
        let short_digest: String = revision.digest.trim_start_matches("sha256:").chars().take(12).collect();
        let name = format!("{name}-{short_digest}");
        let path = match self.export_module(stored, &name, &revision, true, modules).await? {
            Ok(path) => path,
            Err(cause) => return Ok(Err(cause)),
        };
        let reads = modules.reads.get(&revision.digest).into_iter().flatten().filter(|_| may_read);
        for resource in reads.filter_map(|read| self.reader.kind(&read.group, &read.kind)) {
            self.needs.add_read(resource, tenant);
        }
        Ok(Ok(json!({"file": format!("{}{path}", "../".repeat(if tenant.is_some() { 3 } else { 2 }))})))
    }

    /// Writes a revision of the owner of `user` as `name`, unless it has a file already. Gives that file.
    async fn export_module(
        &mut self,
        user: &Value,
        name: &str,
        revision: &ModuleRevision,
        is_run: bool,
        modules: &mut Modules,
    ) -> anyhow::Result<Result<String, String>> {
        let key = (owner(user), revision.digest.clone());
        let known = modules.paths.get(&key).filter(|_| is_run).cloned();
        let is_described = modules.reads.contains_key(&key.1);
        if let Some(path) = known.as_ref().filter(|_| is_described) {
            return Ok(Ok(path.clone()));
        }
        let bytes = match split_transient(self.store(user).fetch(revision, self.evaluator.limits()).await)? {
            Ok(bytes) => bytes,
            Err(cause) => return Ok(Err(cause)),
        };
        let path = match known {
            Some(path) => path,
            None => self.directory.add_module(&[module_directory(&key.0), vec![name]].concat(), &bytes)?,
        };
        if is_run && !is_described {
            match self.evaluator.compile(&key.0, bytes).await {
                Ok(component) => drop(modules.reads.insert(key.1.clone(), component.description().reads.clone())),
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => return Ok(Err(error.to_string())),
            }
        }
        modules.paths.insert(key, path.clone());
        Ok(Ok(path))
    }

    fn store(&self, user: &Value) -> Store {
        Store::new(self.reader.cluster.client(), owner(user))
    }
}

fn owner(object: &Value) -> Owner {
    object["metadata"]["namespace"].as_str().map_or(Owner::Cluster, |namespace| Owner::Tenant(namespace.to_owned()))
}

/// A transient error ends the export. A permanent error is the module's own, and is returned as its message.
fn split_transient<T>(result: Result<T, ModuleError>) -> anyhow::Result<Result<T, String>> {
    match result {
        Err(error) if error.is_transient() => Err(error.into()),
        other => Ok(other.map_err(|error| error.to_string())),
    }
}

/// Makes `policy` fail on all that it matches, as a policy that has never loaded does in the cluster. Unmarked, it
/// would make the whole export unreadable. Left out, it would allow everything.
pub(super) fn mark_unloaded(policy: &mut Value, cause: &str) {
    terminal::warn(format_args!("{} is exported to fail on all that it matches: {cause}", describe(policy)));
    policy["metadata"]["annotations"][UNLOADED] = terminal::printable(cause).into();
}
