apiVersion: v2
name: runlag
description: Why was my task waiting, and what was the CPU executing meanwhile?
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
