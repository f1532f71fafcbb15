#pragma once

#include <string>

#include "ddp/v1/job_service.pb.h"

// The API's messages in words. Results are safe to print, and all but ProgressLine and
// DescribeSplit end with a newline.

namespace ddp {

// "global batch 256 = 2 workers × 4 micro-batches × 32; 235 steps an epoch, the last with 96
// samples"
std::string DescribeSplit(const v1::TrainingPlan& plan);

// The data, the split and the devices, once the job has a plan.
std::string DescribePlan(const v1::Job& job);

std::string ProgressLine(const v1::Job& job);

// Accuracy, digest and where the model is, once the job has succeeded.
std::string DescribeResult(const v1::Job& job);

// A rank's place, and where its time goes.
std::string DescribeMember(const v1::Member& member);

// All of the above that apply.
std::string DescribeJob(const v1::Job& job);

std::string JobTable(const google::protobuf::RepeatedPtrField<v1::Job>& jobs);
std::string WorkerTable(const google::protobuf::RepeatedPtrField<v1::Worker>& workers);
std::string DescribeCluster(const v1::ClusterStatus& status);
std::string StagingLine(const v1::Staging& staging);
std::string DescribeStacks(const v1::GetStacksResponse& all);
std::string DescribeLogLine(const v1::LogLine& line);

}  // namespace ddp
