//! What narrows policies in a cluster, beside their own match: the formats' configuration, and an export's settings.

use witgate_api::model::{Policy, Settings};
use witgate_evaluate::{Gap, Glob, SyncedData, SyncedKind, TenantRules};
use witgate_manifest::{Error, Manifest};

use super::{ControllerFlags, Export, Index, is_namespace};
use crate::formats::{FORMATS, FormatOptions};

/// The default narrows nothing.
#[derive(Default)]
pub(crate) struct ClusterSettings {
    pub(crate) export: Option<Export>,
    pub(super) of_formats: Settings,
    unsynced: Vec<Glob>,
}

impl ClusterSettings {
    pub(crate) fn new(objects: &[Manifest], export: Option<Export>) -> Result<Self, Error> {
        let values: Vec<_> = objects.iter().map(|object| &object.value).collect();
        let mut of_formats = Settings::default();
        for format in FORMATS.iter() {
            of_formats.add(&format.settings(&values).map_err(|(index, faults)| objects[index].site.invalid(faults))?);
        }
        Ok(Self { export, unsynced: Glob::list(&of_formats.unsynced_namespaces), of_formats })
    }

    /// How many of the objects are from the export.
    pub(super) fn exported(&self) -> usize {
        self.export.as_ref().map_or(0, |export| export.size)
    }

    pub(super) fn flags(&self) -> Option<&ControllerFlags> {
        self.export.as_ref().map(|export| &export.index.installation)
    }

    pub(super) fn narrow_options(&self, options: &mut FormatOptions) {
        options.gatekeeper.no_cel |= self.flags().is_some_and(|flags| !flags.gatekeeper_cel);
    }

    pub(super) fn tenant_rules(&self) -> TenantRules {
        let Some(flags) = self.flags() else { return TenantRules::default() };
        TenantRules { kinds: flags.tenant_kinds.clone(), ..TenantRules::installed_in(&flags.namespace) }
    }

    /// Keeps from `policy` the requests that the API server does not send.
    pub(super) fn narrow_policy(&self, policy: &mut Policy) {
        let Some(flags) = self.flags() else { return };
        policy.matches.excluded_namespaces.extend_from_slice(&flags.exempt_namespaces);
        if policy.conventions.uses_installed_operations
            && policy.rule().is_none()
            && policy.admission_operations.is_empty()
        {
            policy.admission_operations.clone_from(&flags.constraint_operations);
        }
    }

    /// Whether `data.inventory` holds `object`. Without an export, every kind counts as synced.
    pub(crate) fn syncs(&self, object: &Manifest) -> bool {
        let namespace = if is_namespace(object) { object.name() } else { object.namespace().unwrap_or_default() };
        let mut synced = self.of_formats.synced.iter();
        (self.export.is_none()
            || synced.any(|synced| synced.kind == object.kind() && synced.api_version() == object.api_version()))
            && !self.unsynced.iter().any(|glob| glob.matches(namespace))
    }

    /// Fills `data.inventory`. With an export, only the export's objects exist so far.
    pub(super) fn sync(&self, data: &SyncedData, objects: &[Manifest]) {
        let existing = self.export.as_ref().map_or(objects, |export| &objects[..export.size]);
        for object in existing.iter().filter(|object| self.syncs(object)) {
            data.put(&object.value.unpacked());
        }
        let Some(Export { index, .. }) = &self.export else { return };
        let declared = self.of_formats.synced.iter().map(|synced| {
            let flag = Index::flag_for(&synced.group, &synced.kind, !index.namespaces.is_empty());
            let cause = format!("the export does not hold every {}; export with {flag}", synced.kind);
            let gap = (!index.holds(&synced.group, &synced.kind, None)).then_some(Gap::Unreadable(cause));
            SyncedKind { api_version: synced.api_version(), kind: synced.kind.clone(), gap }
        });
        data.declare(declared.collect());
    }
}
