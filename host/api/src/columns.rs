//! The columns that `kubectl get` prints for a custom resource.

pub use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceColumnDefinition as Column;

pub fn column(name: &str, type_: &str, json_path: &str) -> Column {
    Column { name: name.to_owned(), type_: type_.to_owned(), json_path: json_path.to_owned(), ..Column::default() }
}

/// Shows the column only with `-o wide`.
pub fn wide(column: Column) -> Column {
    Column { priority: Some(1), ..column }
}

/// A field of the `Ready` condition.
pub fn ready_field(name: &str, field: &str) -> Column {
    column(name, "string", &format!(r#".status.conditions[?(@.type=="Ready")].{field}"#))
}

pub fn ready() -> Column {
    ready_field("Ready", "status")
}

pub fn reason() -> Column {
    ready_field("Reason", "reason")
}

pub fn age() -> Column {
    column("Age", "date", ".metadata.creationTimestamp")
}
