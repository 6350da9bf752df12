//! witgate's own policies, each as the revision in force, with their modules and the waivers.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    model::Owner,
    resources::{ModuleReference, ModuleRevision, PolicyStatus},
};
use witgate_modules::{ModuleError, Store};
use witgate_sandbox::GroupKind;
use witgate_semantics::kubernetes::{text, type_of};

use super::{
    Exporter,
    installation::UNREAD,
    reader::as_written,
    unloaded::{keep_slips, mark_unloaded},
};
use crate::{
    offline::{describe, module_directory},
    terminal::{self, Progress},
};

/// The files of the revisions that were written, and for those that a policy runs the kinds that they look up.
#[derive(Default)]
struct Modules {
    paths: HashMap<(Owner, String), String>,
    reads: HashMap<String, Vec<GroupKind>>,
}

impl Exporter {
    pub(super) async fn own_kinds(&mut self) -> anyhow::Result<()> {
        let policies = self.of_tenants("WasmPolicy").await?;
        let policies = [self.of_cluster("ClusterWasmPolicy").await?, policies].concat();
        let stored = [self.of_cluster("ClusterWasmModule").await?, self.of_tenants("WasmModule").await?].concat();
        let (progress, mut modules) =
            (Progress::new("Exporting policies", Some(stored.len() + policies.len())), Modules::default());
        // The files under test may hold a policy that names one of them.
        for module in &stored {
            let current =
                ModuleRevision::deserialize(&module["spec"]["revisions"][0]).with_context(|| describe(module))?;
            if let Err(cause) =
                self.module(module, text(&module["metadata"]["name"]), &current, false, &mut modules).await?
            {
                self.index.left_out.push(format!("{}: {cause}", describe(module)));
            }
            progress.advance(1);
        }
        for policy in &policies {
            self.policy(policy, &mut modules).await.with_context(|| format!("cannot export {}", describe(policy)))?;
            progress.advance(1);
        }
        for waiver in self.of_cluster("PolicyWaiver").await? {
            self.write_policy(as_written(&waiver, waiver["spec"].clone()))?;
        }
        Ok(())
    }

    pub(super) fn write_policy(&mut self, mut object: Value) -> anyhow::Result<()> {
        keep_slips(&mut object);
        let (kind, name) = (type_of(&object).1.to_lowercase(), text(&object["metadata"]["name"]));
        let path = ["policies", &kind].into_iter().chain(object["metadata"]["namespace"].as_str()).chain([name]);
        self.directory.add_object(&Vec::from_iter(path), &object)
    }

    async fn of_cluster(&mut self, kind: &str) -> anyhow::Result<Vec<Value>> {
        let resource = self.reader.kind(GROUP, kind).context("witgate is not installed in this cluster")?;
        let found = self.reader.list(&resource, None).await?;
        self.forbidden.extend(found.is_none().then_some(resource.api.plural));
        Ok(found.unwrap_or_default())
    }

    /// Whoever may not list them everywhere gets those of the context's namespace.
    async fn of_tenants(&mut self, kind: &str) -> anyhow::Result<Vec<Value>> {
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
            ensure!(witgate_cluster::names::is_label(namespace), "{namespace:?} cannot name a namespace");
            let refusal = || {
                format!("you may not list the {} of the namespace {namespace}; name yours with -n", resource.api.plural)
            };
            all.extend(self.reader.list(&resource, Some(namespace)).await?.with_context(refusal)?);
        }
        Ok(all)
    }

    async fn policy(&mut self, stored: &Value, modules: &mut Modules) -> anyhow::Result<()> {
        let PolicyStatus { conditions, active, .. } = Option::deserialize(&stored["status"])?.unwrap_or_default();
        let generation = stored["metadata"]["generation"].as_i64();
        let ready = conditions.into_iter().find(|own| own.type_ == "Ready" && own.observed_generation == generation);
        let trouble = ready.as_ref().filter(|ready| ready.status != "True");
        if let Some(trouble) = trouble.filter(|own| {
            ["KindNotAllowed", "NamespaceExempt"].contains(&&*own.reason)
                || own.reason == "InvalidSpec" && active.is_none()
        }) {
            terminal::note(format_args!(
                "{} judges nothing, and is not exported: {}",
                describe(stored),
                trouble.message
            ));
            return Ok(());
        }
        if let Some((active, ready)) = active.as_ref().zip(ready.as_ref())
            && ready.message == format!("{} is in force", active.digest)
            && self.forbidden.iter().any(|own| own == UNREAD)
        {
            // With no remark in its status, its kinds are on the allow list that could not be read.
            let allowed = &mut self.index.installation.tenant_kinds;
            let named =
                active.kinds.iter().filter(|own| !own.kinds.is_empty() && own.kinds.iter().all(|kind| kind != "*"));
            allowed.extend(named.filter(|own| !allowed.contains(own)).cloned().collect::<Vec<_>>());
        }
        let spec: Value = match &active {
            Some(active) => active.read_spec().context("its status.active.spec is not JSON")?,
            None => stored["spec"].clone(),
        };
        ensure!(spec.is_object(), "it has no spec");
        let source = match (active, trouble) {
            (Some(active), _) => self.source(stored, &spec, active.module, modules).await?,
            (None, Some(trouble)) => Err(trouble.message.clone()),
            (None, None) => self.source(stored, &spec, None, modules).await?,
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
    async fn source(
        &mut self,
        stored: &Value,
        spec: &Value,
        in_force: Option<ModuleRevision>,
        modules: &mut Modules,
    ) -> anyhow::Result<Result<Value, String>> {
        let (given, home) = (&spec["source"], stored["metadata"]["namespace"].as_str());
        // Without a ServiceAccount, a tenant's policy reads nothing.
        let may_read = home.is_none() || spec["serviceAccountName"].is_string();
        let revision = match (in_force, given["module"].as_str()) {
            (Some(revision), _) => revision,
            (None, Some(reference)) => match lasting(self.store(stored).revision(reference).await)? {
                Ok(revision) => revision,
                Err(cause) => return Ok(Err(cause)),
            },
            (None, None) if given["oci"].is_string() => return Ok(Err("it has not been pulled yet".to_owned())),
            (None, None) => {
                if may_read {
                    self.needs.add_lookups(&self.reader, text(&given["rego"]), home);
                }
                return Ok(Ok(given.clone()));
            }
        };
        let name = given["module"].as_str().map_or("pulled", |reference| ModuleReference::parse(reference).name);
        let name =
            format!("{name}-{}", revision.digest.trim_start_matches("sha256:").chars().take(12).collect::<String>());
        let path = match self.module(stored, &name, &revision, true, modules).await? {
            Ok(path) => path,
            Err(cause) => return Ok(Err(cause)),
        };
        let reads = modules.reads.get(&revision.digest).into_iter().flatten().filter(|_| may_read);
        let kinds: BTreeSet<_> = reads.map(|read| (&read.group, &read.kind)).collect();
        kinds
            .into_iter()
            .filter_map(|(group, kind)| self.reader.kind(group, kind))
            .for_each(|own| self.needs.add_read(own, home));
        Ok(Ok(json!({"file": format!("{}{path}", "../".repeat(if home.is_some() { 3 } else { 2 }))})))
    }

    /// Writes a revision of the owner of `user` as `name`, unless it has a file already. Gives that file.
    async fn module(
        &mut self,
        user: &Value,
        name: &str,
        revision: &ModuleRevision,
        is_run: bool,
        modules: &mut Modules,
    ) -> anyhow::Result<Result<String, String>> {
        let key = (owner(user), revision.digest.clone());
        let (known, is_described) =
            (modules.paths.get(&key).filter(|_| is_run).cloned(), modules.reads.contains_key(&key.1));
        if let Some(path) = known.as_ref().filter(|_| is_described) {
            return Ok(Ok(path.clone()));
        }
        let bytes = match lasting(self.store(user).fetch(revision, self.evaluator.limits()).await)? {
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

/// Parts what is wrong with the module from what is wrong with this export.
fn lasting<T>(result: Result<T, ModuleError>) -> anyhow::Result<Result<T, String>> {
    match result {
        Err(error) if error.is_transient() => Err(error.into()),
        other => Ok(other.map_err(|error| error.to_string())),
    }
}
