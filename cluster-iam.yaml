# A CloudFormation template for the two instance profiles that cluster.yaml names. docs/launching.md explains it.
AWSTemplateFormatVersion: "2010-09-09"
Description: The roles of raylm's head node and worker nodes.

Parameters:
  Bucket:
    Type: String
    Description: The name of the S3 bucket that holds the corpus, the prepared data and the runs.

Resources:
  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetBucketLocation"]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:Describe*", "ec2:RunInstances"]
                Resource: "*"
              # Ray tags an instance when it starts it.
              - Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              # Later, the head may tag and end only the instances of Ray clusters.
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringLike: {"ec2:ResourceTag/ray-cluster-name": "*"}}
              # Starting an instance with a profile needs this right for the profile's role. Ray's default role lacks it.
              - Effect: Allow
                Action: ["iam:PassRole"]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              # EC2 looks up the `resolve:ssm:` name of the machine image with the caller's rights.
              - Effect: Allow
                Action: ["ssm:GetParameters"]
                Resource: "arn:aws:ssm:*::parameter/aws/service/deeplearning/*"
              # EC2 creates this role when an account asks for its first spot instance.
              - Effect: Allow
                Action: ["iam:CreateServiceLinkedRole"]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: raylm-head
      Roles: [{Ref: HeadRole}]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: raylm-worker
      Roles: [{Ref: WorkerRole}]
