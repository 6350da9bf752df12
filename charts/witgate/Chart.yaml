apiVersion: v2
name: witgate
description: Admission policies and object templates that tenants ship as WebAssembly
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [admission, policy, multi-tenancy, webassembly]
