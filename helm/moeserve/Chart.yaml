apiVersion: v2
name: moeserve
description: A shared pool of FP8 and MXFP8 experts for Mixture-of-Experts models, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
