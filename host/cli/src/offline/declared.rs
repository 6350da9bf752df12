//! Sorts manifests into policies, templates and waivers, in the model's terms. No code is loaded here.

use std::collections::{BTreeMap, HashMap, HashSet};

use witgate_api::{
    GROUP,
    model::{Policy, Template},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, InvalidSpec, PolicyWaiver, WasmPolicy, WasmTemplate},
    schema::{decode_resource, suggest},
};
use witgate_compat::{self as compat, ConstraintTemplate, Engines, nco};
use witgate_evaluate::Waiver;
use witgate_manifest::{Error, Manifest};

/// Of witgate's own kinds, those that are read here.
const RUNNABLE: [&str; 5] = ["WasmPolicy", "ClusterWasmPolicy", "WasmTemplate", "ClusterWasmTemplate", "PolicyWaiver"];

/// A model, the manifest that it came from, and the one that holds its code.
pub(super) struct Declaration<'a, T> {
    pub(super) model: T,
    pub(super) manifest: &'a Manifest,
    pub(super) code: &'a Manifest,
}

#[derive(Default)]
pub(super) struct Declared<'a> {
    pub(super) policies: Vec<Declaration<'a, Policy>>,
    pub(super) templates: Vec<Declaration<'a, Template>>,
    pub(super) waivers: Vec<Waiver>,
    /// By the kind of their Constraints.
    pub(super) constraint_templates: BTreeMap<String, (ConstraintTemplate, &'a Manifest)>,
    pub(super) warnings: Vec<Error>,
}

/// Values that a ConstraintTemplate's or a component's schema does not allow.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct BreaksSchema(pub(crate) Error);

pub(crate) fn config_kind(manifest: &Manifest) -> Option<&'static nco::Kind> {
    nco::Kind::of(manifest.group(), manifest.kind())
}

impl<'a> Declared<'a> {
    pub(super) fn sort(
        manifests: &'a [Manifest],
        engines: Engines,
        configs: Option<&nco::Settings>,
    ) -> anyhow::Result<Self> {
        let mut declared = Self::default();
        let current = declared.latest(manifests, configs.is_some());
        for manifest in current.iter().filter(|manifest| manifest.group() == compat::TEMPLATES_GROUP) {
            let template = ConstraintTemplate::read(&manifest.value.unpacked(), engines);
            let template = template.map_err(|faults| manifest.site.invalid(faults))?;
            declared.constraint_templates.insert(template.kind.clone(), (template, manifest));
        }
        for manifest in current {
            match (manifest.group(), configs.zip(config_kind(manifest))) {
                (_, Some((settings, kind))) => declared.add_config(manifest, kind, settings)?,
                (compat::CONSTRAINTS_GROUP, _) => declared.add_constraint(manifest)?,
                _ => declared.add(manifest).map_err(|faults| manifest.site.invalid(faults))?,
            }
        }
        Ok(declared)
    }

    /// Of two definitions of one thing the later counts, as it would in `kubectl apply`.
    fn latest(&mut self, manifests: &'a [Manifest], with_configs: bool) -> Vec<&'a Manifest> {
        let declares = |manifest: &&Manifest| {
            (manifest.is_configuration() && manifest.kind() != "Suite")
                || (with_configs && config_kind(manifest).is_some())
        };
        let mut seen: HashMap<_, &Manifest> = HashMap::new();
        let mut replaced = HashSet::new();
        for manifest in manifests.iter().filter(declares) {
            let identity =
                (manifest.group(), manifest.kind(), manifest.namespace().unwrap_or("default"), manifest.name());
            let Some(earlier) = seen.insert(identity, manifest) else { continue };
            replaced.insert(std::ptr::from_ref(earlier));
            if earlier.value != manifest.value {
                let cause = format!("this replaces the {} of the same name at {}", earlier.kind(), earlier.site);
                self.warnings.push(manifest.site.error("metadata.name", cause));
            }
        }
        manifests.iter().filter(|manifest| !replaced.contains(&std::ptr::from_ref(*manifest))).collect()
    }

    fn add_config(&mut self, manifest: &'a Manifest, kind: &nco::Kind, settings: &nco::Settings) -> Result<(), Error> {
        let model = kind.read(&manifest.value.unpacked(), settings).map_err(|faults| manifest.site.invalid(faults))?;
        self.templates.push(Declaration { model, manifest, code: manifest });
        self.warnings
            .extend(kind.warnings(&manifest.value["spec"]).into_iter().map(|own| manifest.site.invalid([own])));
        Ok(())
    }

    fn add_constraint(&mut self, manifest: &'a Manifest) -> anyhow::Result<()> {
        let defined = self.constraint_templates.get(manifest.kind());
        if super::export::unloaded(manifest).is_some() {
            let model = compat::outline(&manifest.value, defined.map(|(template, _)| template));
            self.policies.push(Declaration { model, manifest, code: manifest });
            return Ok(());
        }
        let Some((template, code)) = defined else {
            let hint = suggest(manifest.kind(), self.constraint_templates.keys().map(String::as_str));
            let cause = format!("no ConstraintTemplate among the files defines {}{hint}", manifest.kind());
            return Err(manifest.site.error("kind", cause).into());
        };
        let model = template.policy(&manifest.value.unpacked()).map_err(|invalid| {
            let error = manifest.site.invalid(invalid.faults);
            if invalid.breaks_schema { anyhow::Error::new(BreaksSchema(error)) } else { error.into() }
        })?;
        self.policies.push(Declaration { model, manifest, code });
        Ok(())
    }

    fn add(&mut self, manifest: &'a Manifest) -> Result<(), Vec<InvalidSpec>> {
        let value = || manifest.value.unpacked().into_owned();
        let one = |fault| vec![fault];
        self.check_identity(manifest).map_err(one)?;
        let mut policy = |model| self.policies.push(Declaration { model, manifest, code: manifest });
        let mut template = |model| self.templates.push(Declaration { model, manifest, code: manifest });
        match (manifest.group(), manifest.kind()) {
            (compat::MUTATIONS_GROUP, _) => policy(compat::mutator(&manifest.value.unpacked())?),
            (compat::EXPANSION_GROUP, _) => policy(compat::expansion(&manifest.value)?),
            (GROUP, "WasmPolicy") => policy(decode_resource::<WasmPolicy>(value())?.to_model().map_err(one)?),
            (GROUP, "ClusterWasmPolicy") => {
                policy(decode_resource::<ClusterWasmPolicy>(value())?.to_model().map_err(one)?);
            }
            (GROUP, "WasmTemplate") => template(decode_resource::<WasmTemplate>(value())?.to_model().map_err(one)?),
            (GROUP, "ClusterWasmTemplate") => {
                template(decode_resource::<ClusterWasmTemplate>(value())?.to_model().map_err(one)?);
            }
            (GROUP, "PolicyWaiver") => {
                self.waivers.push(Waiver::new(&decode_resource::<PolicyWaiver>(value())?).map_err(one)?);
            }
            _ => {}
        }
        Ok(())
    }

    /// What the reader cannot tell: it knows no kinds of Constraints, and takes objects without names.
    fn check_identity(&self, manifest: &Manifest) -> Result<(), InvalidSpec> {
        let kind = manifest.kind();
        let looks_like_one = || {
            ["match", "parameters", "enforcementAction"].iter().any(|field| manifest.value["spec"].get(field).is_some())
                || ["gatekeeper", "constraint"].iter().any(|word| manifest.api_version().contains(word))
        };
        if self.constraint_templates.contains_key(kind) && looks_like_one() {
            let expected = compat::CONSTRAINTS_GROUP;
            return Err(InvalidSpec::new("apiVersion", format!("expected {expected}/v1beta1 for {kind}")));
        }
        if RUNNABLE.contains(&kind) && manifest.name().is_empty() {
            return Err(InvalidSpec::new("metadata.name", "is required"));
        }
        Ok(())
    }
}
