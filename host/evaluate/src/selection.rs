//! A template's selectors of labels and annotations.

use kube::core::{Selector, SelectorExt};
use serde_json::Value;
use witgate_api::resources::{ForEach, InvalidSpec};
use witgate_semantics::string_map;

use crate::matching::selector;

#[derive(Debug)]
pub(crate) struct Selection {
    labels: Option<Selector>,
    annotations: Option<Selector>,
}

impl Selection {
    pub(crate) fn new(for_each: &ForEach) -> Result<Self, InvalidSpec> {
        Ok(Self {
            labels: selector("spec.forEach.labelSelector", &for_each.label_selector)?,
            annotations: selector("spec.forEach.annotationSelector", &for_each.annotation_selector)?,
        })
    }

    pub(crate) fn matches(&self, subject: &Value) -> bool {
        let chooses = |selector: &Option<Selector>, field| {
            selector.as_ref().is_none_or(|selector| selector.matches(&string_map(&subject["metadata"][field])))
        };
        chooses(&self.labels, "labels") && chooses(&self.annotations, "annotations")
    }
}
