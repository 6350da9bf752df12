//! An object with the operations of one mutation.

use json_patch::{AddOperation, PatchOperation, RemoveOperation, ReplaceOperation, jsonptr::PointerBuf};
use serde::Deserialize;
use witgate_engine_kit::tokens_of;

use crate::value::{self, Json, Value};

pub(super) struct Draft {
    /// With the first `applied` operations. Often nothing reads it after the last.
    object: Value,
    applied: usize,
    /// Only `add`, `replace` and `remove`, each of which fits.
    pub(super) operations: Vec<PatchOperation>,
}

impl Draft {
    pub(super) fn of(object: Value) -> Self {
        Self { object, applied: 0, operations: Vec::new() }
    }

    pub(super) fn add(&mut self, path: PointerBuf, value: serde_json::Value) {
        self.operations.push(PatchOperation::Add(AddOperation { path, value }));
    }

    pub(super) fn replace(&mut self, path: PointerBuf, value: serde_json::Value) {
        self.operations.push(PatchOperation::Replace(ReplaceOperation { path, value }));
    }

    pub(super) fn remove(&mut self, path: PointerBuf) {
        self.operations.push(PatchOperation::Remove(RemoveOperation { path }));
    }

    /// The object after all operations so far.
    pub(super) fn object(&mut self) -> Result<&Value, String> {
        for operation in &self.operations[self.applied..] {
            let value = value_of(operation).map(Json::deserialize).transpose().map_err(|error| error.to_string())?;
            let (path, is_insertion) = (operation.path().as_str(), matches!(operation, PatchOperation::Add(_)));
            value::put(&mut self.object, &tokens_of(path), is_insertion, value.map(|Json(value)| value))
                .ok_or_else(|| format!("the object has no {path}"))?;
        }
        self.applied = self.operations.len();
        Ok(&self.object)
    }
}

pub(super) fn value_of(operation: &PatchOperation) -> Option<&serde_json::Value> {
    match operation {
        PatchOperation::Add(AddOperation { value, .. }) | PatchOperation::Replace(ReplaceOperation { value, .. }) => {
            Some(value)
        }
        _ => None,
    }
}
