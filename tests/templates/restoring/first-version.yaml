# As version 0.1.0 stored them. The key is of a cluster that a test made and threw away.
---
{
 "apiVersion": "v1",
 "data": {
  "key": "6OXbUCxbuFtlauMuntKSyIJWH15VDSiDK0CH6/K8mRBaLUCWr543R3FnqkOKaNDqlyj7O3rkiV4BfATs/M47Dw=="
 },
 "immutable": true,
 "kind": "Secret",
 "metadata": {
  "name": "witgate-inventory-key",
  "namespace": "witgate-system"
 },
 "type": "Opaque"
}
---
{
 "apiVersion": "witgate.dev/v1alpha1",
 "kind": "ObjectInventory",
 "metadata": {
  "name": "clusterwasmtemplate-deleted-474fc5bed39bc3ab187c80bb-0",
  "namespace": "witgate-system"
 },
 "spec": {
  "owner": "ClusterWasmTemplate/deleted",
  "page": 0,
  "records": "DiMpz3kzzCfCjM6846zdVGzSDwVRd8z0Ryo2MwZcT9JcwrR+1ak2FPI+F3jN87OBl2OJqIf3EF65VYxoDCPt+tDWJIbllmgFhb2ccTlAk+tjcjvKX4ENZqELkPFK7BPo2XvzG6nYBu2jG1YHOsvJXCL5GmBzHzJju2DZMLucUzM5Hho5MKcr6kPuHGboteI4gDHJAuGhF4uBMC+sgncUUgsV0iu+yk++bLyEVj+JfPlH/jB5y8cJSlKXNsNh7et7BXC6pWvDD2ccc6pAjo7ojTyKmxvZ/4c7yqIryRy8sa86dwehCFs1RB3SCRsBe+G8UNjFewv/tXQZJHny/AX9rGwDPVQknCgmdrqn+1XkylZh8Rfeq+IYUIMaeKhuQkiFfzAdyoUlp6W50Ofncy5nBm4fome1pQMo909ZYDDJH0mrxM9kwSv2Q4NSHnPd61KqBkk0fuxy9hXnasAkCdYdh3/j10RH+xLr99n2BJaGyequVJPdMPqMSqvcXXJWfZtbUfF7NYn6XKo2GgPuz/BXE3A8ZtztmPRwe6uIns1JWDCbWIUUgQJ9nhiZhzAqSY+nhuzEFR+tYBzb6S7pEw=="
 }
}
---
{
 "apiVersion": "witgate.dev/v1alpha1",
 "kind": "ObjectInventory",
 "metadata": {
  "name": "clusterwasmtemplate-deleted-474fc5bed39bc3ab187c80bb-1",
  "namespace": "witgate-system"
 },
 "spec": {
  "owner": "ClusterWasmTemplate/deleted",
  "page": 1,
  "records": "{\"subject\":{\"kind\":\"Namespace\",\"name\":\"team\"},\"objects\":[{\"kind\":\"ConfigMap\",\"namespace\":\"team\",\"name\":\"of-deleted\",\"apiVersion\":\"v1\",\"uid\":\"fe05c669-d220-445a-98d2-30415994e26d\",\"applied\":{\"desired\":\"b7ef3a96879ec30673a1f268\",\"form\":{\"own\":\"0919f83ac3b95d420eabfa6a\"}}}]}\n"
 }
}
---
{
 "apiVersion": "witgate.dev/v1alpha1",
 "kind": "ObjectInventory",
 "metadata": {
  "name": "clusterwasmtemplate-team-bfec16491deac4eabc99ae8a-0",
  "namespace": "witgate-system"
 },
 "spec": {
  "owner": "ClusterWasmTemplate/team",
  "page": 0,
  "records": "76p462EsUxCZpdCdTJVXAn5XaMWTzo9WGmZEFvD2twL4+0/yY2+00eXhv2lxS9u2pQmKxEIF+wvZpcWhr3f/ZjFSEP2ZIhsckmjMn9f6DOWIM37yQ8LWZ3hbQDMFpC01q4i9FuJ/SEnx1LhPxpQoo8cl2AGu95Ja1F/IIN9DS0A+3dmXU+MM9KRkIDAZUu0+llth1zO7gvLl9YzjH91xTkHgY2Ne8Qc6rsakbsfyWGXS/SBGlFxmvN97yQprWonMRVT0BidcfBz+4zLAFAu0H59wpc66MauPqygCwzfcD3l3i1dbCF/onXyNL1hBExpYIxA//5xZGiv8U50DNM4jU79IoxfuomxHuanp9/WAvTc6BXMTwJ2GidJ7/tfmTyu1/FKwXBimywno5D8+wrYGyGV4HOFTwqN/0T6fSWgT45/JibXJX9vhFZHSfP/Tl+c76M7JDsp9D5ahcunfdhv52zT12kJDtkDdgHWvURexmJPp2UUhYfAAFcfmzTiYw+s9u6zT1hfp223gTZEZMHwe6KN4Bpz8vIWl2w2ydTQ53qN6kk2XzuqDh+8FXsHTTFWoSd2l6qcKssxH5arzL8SEF6h0L6PZOgylxkAhngX+JFo3EWvBzWU/Q9pbdRkx77N/4NJsWEJAPkhEZ8jLl/5yA84u7P2R/5zmb0tLBpu6cbujkRgJFg7S4VQodyG6c4+VXILQG2VRgPxAViGrsjnDIhlFRd4ChYxi4rnJQvlXZN20DpH3R5DeIDz3BnUkVBxjznpZhpULuaImPXZtjnc1Dk3b8ieCNp80yc3V"
 }
}
---
{
 "apiVersion": "witgate.dev/v1alpha1",
 "kind": "ObjectInventory",
 "metadata": {
  "name": "clusterwasmtemplate-team-bfec16491deac4eabc99ae8a-1",
  "namespace": "witgate-system"
 },
 "spec": {
  "owner": "ClusterWasmTemplate/team",
  "page": 1,
  "records": "{\"subject\":{\"kind\":\"Namespace\",\"name\":\"team\"},\"objects\":[{\"kind\":\"ConfigMap\",\"namespace\":\"team\",\"name\":\"adopted\",\"apiVersion\":\"v1\",\"uid\":\"1fb9b9bf-8536-4ab1-b239-5d50f9fcf9b7\",\"applied\":{\"desired\":\"6d7bbb530146eab023f7f11e\",\"form\":{\"own\":\"04ca16ffcded37135b4c52ac\"}}},{\"kind\":\"ConfigMap\",\"namespace\":\"team\",\"name\":\"also-made\",\"apiVersion\":\"v1\",\"uid\":\"4ab7492d-2874-4789-b889-fec6d5975897\",\"applied\":{\"desired\":\"7f364a7f5cc943faa3992c61\",\"form\":{\"own\":\"04ca16ffcded37135b4c52ac\"}}},{\"kind\":\"ConfigMap\",\"namespace\":\"team\",\"name\":\"made\",\"apiVersion\":\"v1\",\"uid\":\"7be0222b-86d7-4bfe-8dd9-c7eb28ea322e\",\"applied\":{\"desired\":\"158c5ea879ac4346493c68f0\",\"form\":{\"own\":\"04ca16ffcded37135b4c52ac\"}}}]}\n"
 }
}
---
{
 "apiVersion": "v1",
 "data": {
  "a": "b"
 },
 "kind": "ConfigMap",
 "metadata": {
  "annotations": {
   "witgate.dev/generated-by": "ClusterWasmTemplate/team"
  },
  "labels": {
   "witgate.dev/managed": "true"
  },
  "name": "adopted",
  "namespace": "team",
  "uid": "1fb9b9bf-8536-4ab1-b239-5d50f9fcf9b7"
 }
}
---
{
 "apiVersion": "v1",
 "data": {
  "a": "b"
 },
 "kind": "ConfigMap",
 "metadata": {
  "annotations": {
   "witgate.dev/generated-by": "ClusterWasmTemplate/team"
  },
  "labels": {
   "witgate.dev/managed": "true"
  },
  "name": "also-made",
  "namespace": "team",
  "uid": "4ab7492d-2874-4789-b889-fec6d5975897"
 }
}
---
{
 "apiVersion": "v1",
 "data": {
  "a": "b"
 },
 "kind": "ConfigMap",
 "metadata": {
  "annotations": {
   "witgate.dev/generated-by": "ClusterWasmTemplate/team"
  },
  "labels": {
   "witgate.dev/managed": "true"
  },
  "name": "made",
  "namespace": "team",
  "uid": "7be0222b-86d7-4bfe-8dd9-c7eb28ea322e"
 }
}
---
{
 "apiVersion": "v1",
 "data": {
  "a": "b"
 },
 "kind": "ConfigMap",
 "metadata": {
  "annotations": {
   "witgate.dev/generated-by": "ClusterWasmTemplate/deleted"
  },
  "labels": {
   "witgate.dev/managed": "true"
  },
  "name": "of-deleted",
  "namespace": "team",
  "uid": "fe05c669-d220-445a-98d2-30415994e26d"
 }
}
